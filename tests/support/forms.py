"""One small table, and the many forms in which people save it."""

import bz2
import csv
import gzip
import io
import json
import random
import unicodedata
import zipfile
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

SETTINGS = {
    "id": "txn id",
    "entity": "card",
    "time": "time",
    "amount": "amount",
    "categorical": ["city", "zip"],
    "counterparties": ["merchant"],
    "label": "fraud",
    "label_delay": "2d",
}
CITIES = ["Zürich", "Paris, FR", 'The "Strand"', "O'Fallon", "a;b|c", "two\nlines", "=1+1", "<b>'); --", None]


def make_rows(count=120):
    draw = random.Random(0)
    return [
        {
            "txn id": 9_007_199_254_740_993_000 + index,
            "card": 17850 + draw.randrange(6),
            "time": datetime(2024, 3, 1) + timedelta(hours=11 * index, seconds=draw.randrange(3600)),
            "amount": None if index % 17 == 3 else Decimal(draw.randrange(-50_000, 900_000)) / 100,
            "city": CITIES[index % len(CITIES)],
            "zip": f"{draw.randrange(5) * 700:05}",
            "merchant": None if index % 13 == 5 else draw.randrange(8),
            "fraud": None if index % 29 == 7 else int(index % 4 == 0),
        }
        for index in range(count)
    ]


def _european(text):
    return text.translate(str.maketrans(",.", ".,"))


def _offset(time):
    return time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=-3, minutes=-30))).isoformat()


TIMES = [
    str,
    _offset,
    *(
        lambda time, pattern=pattern: time.strftime(pattern)
        for pattern in (
            "%Y-%m-%dT%H:%M:%S.000Z",
            "%d/%m/%Y %H:%M:%S",
            "%m/%d/%Y %I:%M:%S %p",
            "%d.%m.%y, %H:%M:%S",
            "%a, %d %b %Y %H:%M:%S GMT",
            "%B %d, %Y %H:%M:%S",
            "%Y%m%d%H%M%S",
        )
    ),
]
AMOUNTS = [
    str,
    lambda amount: f"{amount:,.2f}",
    lambda amount: f"${amount:,.2f}" if amount >= 0 else f"(${-amount:,.2f})",
    lambda amount: _european(f"{amount:,.2f} €"),
    lambda amount: f"{abs(amount):,.2f}".replace(",", "\xa0").replace(".", ",") + "-" * (amount < 0),
    lambda amount: f"{amount:.5E}",
]
WHOLES = [str, "{}.0".format, " {} ".format]
LABELS = [("0", "1"), ("No", "YES "), ("false", "True"), ("0.0", "1.0")]


def _spell(rows, draw):
    """Every value as text, each column in one style."""
    labels, missing = draw.choice(LABELS), draw.choice(["", "NA", "null", "\\N", "N/A"])
    styles = {
        "time": draw.choice(TIMES),
        "amount": draw.choice(AMOUNTS),
        "card": draw.choice(WHOLES),
        "merchant": draw.choice(WHOLES),
        "fraud": labels.__getitem__,
        "zip": draw.choice([str, '="{}"'.format]),
    }
    return [
        {name: missing if value is None else styles.get(name, str)(value) for name, value in row.items()}
        for row in rows
    ]


def _delimited(path, rows, draw):
    rows, text = _spell(rows, draw), io.StringIO()
    writer = csv.writer(
        text,
        delimiter=draw.choice(",;\t|"),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=draw.choice(["\n", "\r\n"]),
    )
    trailing = [""] * (draw.random() < 0.2)
    if draw.random() < 0.3:
        writer.writerows([["Payments, March 2024"], ["Exported by", "risk"], []])
    writer.writerow([*map(draw.choice([str, str.upper, " {} ".format]), rows[0]), *trailing])
    empty_rows = draw.random() < 0.3
    for index, row in enumerate(rows):
        writer.writerow([*row.values(), *trailing])
        if empty_rows and index % 9 == 0:
            writer.writerow([""] * draw.choice([0, len(row)]))
    encoding = draw.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
    form = draw.choice(["NFC", "NFD"]) if encoding == "utf-8" else "NFC"
    content = unicodedata.normalize(form, text.getvalue()).encode(encoding)
    match draw.choice(["", "", "gz", "bz2", "zip"]):
        case "gz":
            path.with_suffix(".CSV.gz").write_bytes(gzip.compress(content))
        case "bz2":
            path.with_suffix(".tsv.bz2").write_bytes(bz2.compress(content))
        case "zip":
            with zipfile.ZipFile(path.with_suffix(".csv.zip"), "w") as archive:
                archive.writestr("inner.csv", content)
        case _:
            path.with_suffix(".csv").write_bytes(content)


def _json_lines(path, rows, draw):
    if draw.random() < 0.3:
        rows = _spell(rows, draw)
    sparse = draw.random() < 0.5
    kept = ({name: value for name, value in row.items() if value is not None or not sparse} for row in rows)
    lines = (json.dumps(row, default=lambda v: float(v) if isinstance(v, Decimal) else str(v)) for row in kept)
    path.with_suffix(".jsonl").write_text("\n".join(lines))


def _workbook(path, rows, draw):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this export"])
    sheet = book.create_sheet("Payments")
    if draw.random() < 0.5:
        sheet.append(["Payments"])
        sheet.append([])
    sheet.append(list(rows[0]))
    for row in rows:
        sheet.append([str(value) if name == "txn id" else value for name, value in row.items()])
    book.save(path.with_suffix(".xlsx"))


def _typed(rows, draw):
    whole = [pa.int64(), pa.int32(), pa.float64(), pa.float32(), pa.string(), pa.decimal128(22, 3)]
    types = {
        "txn id": [pa.int64(), pa.uint64(), pa.string(), pa.decimal128(38, 0)],
        "card": whole,
        "merchant": whole,
        "time": [pa.timestamp("ns"), pa.timestamp("ms"), pa.timestamp("us", "Asia/Tokyo"), pa.string()],
        "amount": [pa.float64(), pa.float32(), pa.decimal128(9, 2), pa.decimal128(38, 18), pa.string()],
        "city": [pa.string(), pa.large_string(), pa.binary()],
        "zip": [pa.string(), pa.dictionary(pa.int32(), pa.string())],
        "fraud": [pa.int8(), pa.bool_(), pa.float64(), pa.string()],
    }
    columns = {}
    for name in rows[0]:
        values, kind = pa.array([row[name] for row in rows]), draw.choice(types[name])
        columns[name] = (values.cast(pa.string()) if name == "amount" else values).cast(kind)
    return pa.table(columns)


def _parquet(path, rows, draw):
    pq.write_table(_typed(rows, draw), path.with_suffix(".parquet"), row_group_size=25)


def _arrow(path, rows, draw):
    table = _typed(rows, draw)
    with draw.choice([pa.ipc.new_file, pa.ipc.new_stream])(path.with_suffix(".arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=50)


WRITERS = [_delimited, _parquet, _delimited, _json_lines, _delimited, _workbook, _delimited, _arrow]


def write_clean(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "clean.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "clean.csv"


def write_form(folder, rows, seed):
    """Write the rows into `folder` in a form drawn by `seed`: one file or several, of one format or many."""
    draw, count = random.Random(seed), 3 if seed % 3 == 2 else 1
    folder.mkdir(parents=True)
    writers = [WRITERS[seed % len(WRITERS)], *draw.choices([_parquet, _arrow, _workbook], k=count - 1)]
    draw.shuffle(writers)
    for part, writer in enumerate(writers):
        names = draw.sample(list(rows[0]), len(rows[0]))
        own = rows[part * len(rows) // count : (part + 1) * len(rows) // count]
        writer(folder / f"part-{part}", [{name: row[name] for name in names} for row in own], draw)
    return folder
