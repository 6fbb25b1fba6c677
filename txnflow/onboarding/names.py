"""What a column's name suggests. Each vocabulary lists the usual words, the strongest evidence first."""

import re
from functools import cache

OUTCOME = "fraud frauds fraudulent fraude betrug chargeback cbk laundering dispute disputed verdict"
ANSWER = "label labels target"
LABEL = f"fraud frauds fraudulent fraude betrug chargeback cbk laundering {ANSWER} suspicious class y"
FRAUD_VALUES = {"fraud", "fraudulent", "fraude", "chargeback"}
POSITIVE_VALUES = FRAUD_VALUES | {"positive", "bad", "suspicious", "confirmed"}
EVENT = "transaction transactions trans txn tx trx tran payment event auth order purchase transfer buchung"
TIME = "timestamp datetime time ts date dt datum zeit fecha data epoch unix step created at day days hour seconds"
OTHER_TIME = (
    "birth dob born open opened signup registered expiry expires expiration report reported known updated "
    "modified deleted settled settlement posted posting loaded last first since fraud chargeback dispute"
)
CALENDAR = "year month day hour minute second week weekday dow quarter date time"
CLOCK = "time clock hour hours hr hh hhmm hhmmss tm tod zeit uhrzeit hora heure ora tijd"
ZONE = "timezone tz zone offset"
TIME_QUALIFIERS = f"{EVENT} of local utc gmt created at"
SPAN = "duration length elapsed age delay latency"
PRICE = "price preis precio prix prezzo preço prijs"
AMOUNT = f"amount amt betrag montant importe importo monto valor bedrag umsatz gross value total sum revenue {PRICE}"
QUANTITY = "quantity qty units menge anzahl cantidad quantité quantite quantità quantidade aantal"
CURRENCY = "currency ccy währung waehrung moneda devise valuta moeda"
SCORE = "score scores probability proba prob prediction predicted risk"
OTHER_AMOUNT = "balance limit fee tax avg mean average count previous prev old new"
PERSON = (
    "customer cust user client cardholder member household kunden kunde cliente buyer shopper payer sender "
    "orig originator"
)
INSTRUMENT = "account acct acc konto card cc pan karte wallet iban entity"
OWNER = f"{PERSON} {INSTRUMENT}"
COUNTERPARTY = (
    "merchant merch terminal device payee beneficiary receiver recipient dest destination counterparty store shop "
    "target vendor seller atm ip händler haendler comercio"
)
IDENTIFIER = "id ids uuid guid key no nr num number nummer ref reference hash token"
ROW_ID = f"{EVENT} {IDENTIFIER}"
NAMING = f"{IDENTIFIER} name code address fingerprint from to source"
KIND = "type category kind status country region branch segment group"
CODE = f"{IDENTIFIER} {KIND} code mcc zip zipcode postcode postal plz bin"
TEXT = "description descr memo narrative note notes comment text verwendungszweck concepto libellé omschrijving"
VERSION = "updated modified changed synced loaded version revision"
STATUS = "status state result outcome estado statut stato success paid approved active response error"
MARKER = "is was at on date flag soft row record charge financial code reason zahlungs buchungs"
# These are the beginnings of words, in values or in the names of flags.
DELETED = "delet removed gelöscht geloescht eliminad borrad supprim excluíd verwijder"
FAILED = "fail declin reject denied cancel void fehlge abgelehnt storn fallid rechaz anul annul échou refus recusad"
PENDING = "pend authori vorgemerkt ausstehend attente"
UNDECIDED = f"{PENDING} unk unlab undecided review unbekannt desconocid inconnu"
PERSONAL = (
    "email mail phone mobile tel ssn dob birth birthday birthdate address street passport iban pan cvv cvc "
    "surname firstname lastname fullname"
)


@cache
def words(name: str) -> list[str]:
    """`isFraud?` is `is fraud`. Names that were run together, such as `CUSTOMERID`, are split too."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    prefixes = "|".join(f"{EVENT} {PERSON} {INSTRUMENT} {COUNTERPARTY} is".split())
    suffixes = "|".join(f"{IDENTIFIER} fraud amount amt date time datetime name".split())
    separated = re.sub(rf"\b({prefixes})({suffixes})\b", r"\1 \2", spaced.casefold().replace("_", " "))
    # No ordinary word ends in one of these, so whatever comes before it is a word too.
    separated = re.sub(
        r"(?<=\w{3})(num|number|nummer|code|zip|amount|betrag|price|preis|status|total)\b", r" \1", separated
    )
    return re.findall(r"[^\W\d]+|\d+", separated)


def mentions(name: str, vocabulary: str) -> bool:
    return not set(words(name)).isdisjoint(vocabulary.split())


def has_only(name: str, vocabulary: str) -> bool:
    return all(word in vocabulary.split() or word.isdigit() for word in words(name))


def is_just(name: str, vocabulary: str, qualifiers: str) -> bool:
    """Whether a name has a word of `vocabulary`, and otherwise only `qualifiers`."""
    return mentions(name, vocabulary) and has_only(name, f"{vocabulary} {qualifiers}")


def identifies(name: str, vocabulary: str) -> bool:
    """Whether a column names such a thing (`merchant_id`), rather than describes one (`merchant_city`)."""
    return is_just(name, vocabulary, f"{NAMING} {EVENT} {INSTRUMENT}")


def ends_with(name: str, vocabulary: str) -> bool:
    return not set(words(name)[-1:]).isdisjoint(vocabulary.split())


def has_stem(text: str, stems: str) -> bool:
    return any(word.startswith(tuple(stems.split())) for word in words(text))


def marks_row(name: str) -> bool:
    """Whether a flag is about its row (`is_deleted`, or a tool's `_sdc_deleted_at`), unlike `card_deleted`."""
    return name.startswith("_") or sum(word not in f"{MARKER} {EVENT}".split() for word in words(name)) == 1


def is_placeholder(value: str) -> bool:
    is_filler = re.fullmatch(r"\D{0,5}0[-0]*|-\d+|9{3,}", value)
    return bool(is_filler) or has_stem(value, "guest gast anon unk unbekannt walk invitad default")
