import io
import json
import math
import re
import time

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import analysis
from analysis.sources.tables import numbers
from attnres_jax import UserError
from tests.support.helpers import attnres

SIZES = [(194, 38.7, 1.931, 1.909), (241, 45.4, 1.895, 1.875), (296, 62.1, 1.829, 1.809), (1436, 87.9, 1.766, 1.746)]
ROWS = [
    {"variant": variant, "params": params * 10**6, "tokens": round(tokens * 1e9), "loss": loss}
    for params, tokens, *losses in SIZES
    for variant, loss in zip(("prenorm", "block"), losses, strict=True)
]
FRAME = pd.DataFrame(ROWS)
CLEAN = FRAME.to_csv(index=False)


def long(header, line):
    return "\n".join([header, *(line.format(**row, m=row["params"] / 1e6, b=row["tokens"] / 1e9) for row in ROWS)])


def wide(header, line):
    return "\n".join([header, *(line.format(*size) for size in SIZES)])


def german(text):
    return text.translate(str.maketrans(".,", ",."))


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes on the runs"])
    sheet = book.create_sheet("Runs")
    for row in (
        ["Scaling runs"],
        [],
        [None, *FRAME.columns],
        *([None, *r] for r in FRAME.sort_values("variant").values.tolist()),
    ):
        sheet.append(row)
    sheet.merge_cells("B4:B7")
    book.save(content := io.BytesIO())
    return content.getvalue()


FILES = {
    "bom-crlf.csv": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "utf16-tabs.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "case-and-spaces.csv": CLEAN.upper().replace(",", " ,\u00a0"),
    "title-gaps-total.csv": "Loss, by params, of our runs\n\n"
    + CLEAN.replace("\nblock", "\n,,,\nblock")
    + "Mean,1,1,1.8\nSource: us",
    "pasted.txt": "```csv\n" + CLEAN.replace("block", "\x1b[32mBlock.\x1b[0m", 1) + "```",
    "latin1.csv": ("R\u00e9sultats\n" + CLEAN).encode("cp1252"),
    "suffixes.csv": long("Method,N,D,Val Loss", "{variant},{m:g}M,{b} B,{loss}"),
    "thousands.csv": long("variant,params,tokens,loss", '{variant},"{params:,}","{tokens:_}",{loss}'),
    "german.csv": "sep=;\n" + german(long("variant;params;tokens;loss", "{variant};{params:,};{b}B;{loss}")),
    "german-units.csv": german(long("variant;Params (M);Tokens [billions];loss", "{variant};{m:,.0f};{b:.3f};{loss}")),
    "units.csv": long("variant,params_m,tokens (B),loss", '{variant},"{m:,.0f}",{b:.3f},{loss}'),
    "aligned.txt": FRAME.to_string(index=False),
    "model-column.csv": CLEAN.replace("variant", "Model"),
    "wandb.csv": long(
        '"Name","State","config.variant","model/n_params","train/tokens","train/loss","eval/loss","eval/tokens"',
        '"run-{m}-{loss}","finished","{variant}","{params}","{tokens}","9.9","{loss}","5000"',
    ),
    "wide.csv": wide("params,tokens,prenorm,block", "{}M,{}B,{},{}"),
    "wide-affixes.csv": wide("params,tokens,val_loss_prenorm,val_loss_block", "{}M,{}B,{},{}"),
    "README.md": "# Results\n\n| Flag | Use |\n|---|---|\n| a | b |\n\nText.\n\n"
    + wide(
        "| Params | Tokens | Heads | d | LR | Pre-Norm | `Block` |\n|:--|--:|-|-|-|-|-|",
        "| {}M | {}B | 2 | 896 | 2.9e-3 | {} | **{}** |",
    )
    + "\n\nMore text.",
    "records.json": json.dumps({"note": "x", "runs": ROWS}, indent=1),
    "columns.json": FRAME.to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "nested.jsonl": "\n\n".join(
        json.dumps({"config": row | {"loss": None}, "val": {"loss": row["loss"], "tokens": 5}}) for row in ROWS
    ),
    "book.xlsx": workbook(),
}


def read(tmp_path, content, name="runs.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return analysis.fit(tmp_path / name, **options)


def assert_is_clean(result):
    found, expected = (frame.sort_values("loss", ignore_index=True) for frame in (result.runs, FRAME))
    pd.testing.assert_frame_equal(found[list(FRAME)], expected, check_dtype=False, rtol=1e-12)
    assert list(result.multipliers.method) == ["paired by size"]


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    assert_is_clean(read(tmp_path, FILES[name], name))


def test_columns_units_and_perplexity_on_request(tmp_path):
    table = FRAME.assign(params=FRAME.params / 1e6, loss=FRAME.loss.map(math.exp)).set_axis(
        ["who", "big", "seen", "ppl"], axis=1
    )
    options = {"columns": {"variant": "WHO", "params": "big", "tokens": "seen"}, "units": {"params": "M"}}
    with pytest.raises(UserError, match="--perplexity"):
        read(tmp_path, table.to_csv(), **options)
    assert_is_clean(read(tmp_path, table.to_csv(), perplexity=True, **options))


def test_the_command_line_passes_its_options_on(tmp_path):
    (tmp_path / "t.csv").write_text(wide("n,c,old,new", "{},{},{},{}"))
    options = ["--column=loss=old", "--column=loss=new", "--unit=flops=PF-days", "--unit=params=1e6", "--baseline=OLD"]
    found = json.loads(attnres("fit", tmp_path / "t.csv", *options, "--where=params < 1B", "--json").stdout)
    assert [row["flops"] for row in found["fits"]["new"]["residuals"]] == pytest.approx(
        [size[1] * 8.64e19 for size in SIZES[:3]]
    )
    assert list(found["multipliers"]) == ["new"]


def test_a_column_of_run_names_is_not_a_variant(tmp_path):
    table = FRAME.query("variant == 'block'").drop(columns="variant").assign(name=list("abcd"), model=list("wxyz"))
    result = read(tmp_path, table.to_csv())
    assert list(result.fits.index) == ["all"]
    assert any("C = 6ND" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("loss < 1.92", 7),
        ("Variant == 'BLOCK'", 4),
        ("params<=296M and variant != block", 3),
        ("flops > 5e19", 6),
        ("`my note` = a", 6),
    ],
)
def test_filters(tmp_path, where, rows):
    assert len(read(tmp_path, FRAME.assign(**{"my note": list("aaaaaabb")}).to_csv(), where=where).runs) == rows


@pytest.mark.parametrize(
    "where",
    [
        "__import__('os').getpid()",
        "loss < 1 + 1",
        "loss < 2 or True",
        "loss <",
        "",
        "nope == 1",
        "loss < x",
        "loss < 0",
    ],
)
def test_a_filter_is_never_code(tmp_path, where):
    with pytest.raises(UserError, match="--where"):
        read(tmp_path, CLEAN, where=where)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.895", "1.8.95"), "runs.csv, row 4: '1.8.95' in the column 'loss' is not a number"),
        (CLEAN.replace("194000000", "194,000,000"), "row 2: 6 cells under a header of 4"),
        (CLEAN.replace("1.895", "-1.895"), "row 4: loss must be positive"),
        (CLEAN.replace("241000000", ""), "row 4: the run has a loss but no params"),
        (CLEAN.replace("\nblock", "\n", 1), "row 3: the variant is blank"),
        (CLEAN.replace("block,296", '"block,296'), "row 7: a quoted value runs to the end"),
        ("flops,loss\n" + '"1,250G",3\n' * 3, "row 2: '1,250G' in the column 'flops' could be 1.250 or 1250"),
        ("flops,a/val_loss,b/val_loss\n1e9,2.5,2.6", "loss could be any of the columns"),
        ("flops,loss,loss\n1e9,2.5,2.6", "loss could be any of the columns"),
        ("flops,seed,loss\n1e9,0,2.5\n1e9,0,2.6", "rows 2, 3: one variant, size and seed"),
        ("x,y\n1,2", "no column for the loss"),
        ("flops,loss\n", "no rows"),
        ("", "is empty"),
        ('{"flops": 1, "loss": 2}\n{"flops": ', "line 2: not valid JSON"),
        (b"PK\x03\x04junk", "not a readable xlsx"),
        (b"\xd0\xcf\x11\xe0\x00", "Save it as"),
        ("flops,loss,attnres_format\n1e9,2.5,99", "has format 99"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(tmp_path, content)


def test_a_table_beyond_the_limit_is_refused_before_it_is_parsed(tmp_path):
    start = time.process_time()
    with pytest.raises(UserError, match="limit of 100,000 rows"):
        read(tmp_path, "flops,loss\n" + "1e9,2.5\n" * 1_000_000)
    assert time.process_time() - start < 3


@given(
    whole=st.integers(0, 10**12),
    cents=st.integers(0, 99),
    group=st.sampled_from(["", ",", " ", "\u202f", "'", "_"]),
    comma=st.booleans(),
)
def test_grouped_numbers_round_trip(whole, cents, group, comma):
    text = f"{whole:,}.{cents:02}".replace(",", group)
    assert numbers.parse(german(text) if comma else text, "tokens") == float(f"{whole}.{cents:02}")


@pytest.mark.parametrize(
    ("text", "role", "value"),
    [
        ("38.7B", "tokens", 38_700_000_000),
        ("1.2 \u00d7 10\u00b9\u2078", "flops", 1.2e18),
        ("1,200E+18", "flops", 1.2e18),
        ("3 EFLOPs", "flops", 3e18),
        ("2 PF-days", "flops", 1.728e20),
        ("1:01:01", "seconds", 3661),
        ("2.5 h", "seconds", 9000),
        ("1.90 \u00b1 0.01", "loss", 1.9),
        ("1,23,45,678", "params", 12_345_678),
    ],
)
def test_notations(text, role, value):
    assert numbers.parse(text, role) == value


@given(st.text("0123456789.,e-+ kMB'x^", max_size=12))
def test_any_text_is_a_number_or_a_value_error_and_agrees_with_python(text):
    try:
        value = numbers.parse(text, "flops", ".")
    except ValueError:
        return
    if re.fullmatch(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", text):
        assert value == float(text)
