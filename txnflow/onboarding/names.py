"""What a column's name suggests. Each vocabulary lists the usual words, the strongest evidence first."""

import re
from collections.abc import Sequence
from functools import cache

LABEL = "fraud frauds fraudulent fraude betrug chargeback cbk laundering label target suspicious class y"
OUTCOME = "fraud fraudulent fraude betrug chargeback cbk dispute disputed laundering label target verdict"
FRAUD_VALUES = {"fraud", "fraudulent", "fraude", "chargeback"}
POSITIVE_VALUES = FRAUD_VALUES | {"positive", "bad", "suspicious", "confirmed"}
EVENT = "transaction transactions trans txn tx trx tran payment event auth order purchase transfer buchung"
TIME = "timestamp datetime time ts date dt datum zeit fecha data epoch unix step created at day days hour seconds"
OTHER_TIME = (
    "birth dob born open opened signup registered expiry expires expiration report reported known updated "
    "modified settled settlement posted posting loaded last first since fraud chargeback dispute"
)
CALENDAR = "year month day hour minute second week weekday dow quarter date time"
CLOCK = "time clock hour hours hr hh hhmm hhmmss tm tod zeit uhrzeit hora heure ora tijd"
ZONE = "timezone tz zone offset"
TIME_QUALIFIERS = f"{EVENT} of local utc gmt created at"
SPAN = "duration length elapsed age delay latency"
PLAIN_AMOUNT = "amount amt betrag montant importe importo monto valor bedrag umsatz"
AMOUNT = f"{PLAIN_AMOUNT} gross value total sum price"
SCORE = "score scores probability proba prob prediction predicted risk"
OTHER_AMOUNT = "balance limit fee tax avg mean average count previous prev old new"
PERSON = (
    "customer cust user client cardholder member household kunde cliente buyer shopper payer sender orig originator"
)
INSTRUMENT = "account acct acc konto card cc pan karte wallet iban entity"
COUNTERPARTY = (
    "merchant terminal device payee beneficiary receiver recipient dest destination counterparty store shop "
    "vendor seller atm ip händler haendler comercio"
)
IDENTIFIER = "id ids uuid guid key no nr num number ref reference hash token"
NAMING = f"{IDENTIFIER} name code address fingerprint from to source"
CODE = f"{IDENTIFIER} code mcc zip zipcode postcode postal bin type category kind status country region branch"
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


def best_match(names: Sequence[str], vocabulary: str) -> str | None:
    """The name with the earliest word of `vocabulary`. Ties go to the fewest words, and then to the first name."""
    for word in vocabulary.split():
        if matches := [name for name in names if word in words(name)]:
            return min(matches, key=lambda name: len(words(name)))
    return None
