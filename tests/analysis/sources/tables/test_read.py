"""Tables as people save them. Each must give the runs of the clean one, or a message that names the fault."""

import io
import json
import math
import re
import time

import openpyxl
import pandas as pd
import pytest

import analysis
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
    sheet["H50000"].number_format = "0.0"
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
    "title-in-another-code-page.csv": ("Ergebnisse f\u00fcr uns\n" + CLEAN).encode("cp437"),
    "annotated.csv": wide("params,tokens,prenorm,block", "{}M,{}B,{}[1],{} (-1.1%)"),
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
    "notebook.md": '|Flag|Use|\n|-|-|\n|a|b|\n```python\nf(1,\n"""\n\n```\n'
    + f"```\n{FRAME.to_string(index=False)}\n```",
    "pre-ln.csv": CLEAN.replace("prenorm", "Pre-LN"),
    "pre-ln-wide.csv": wide("params,tokens,Baseline (Pre-LN),block", "{}M,{}B,{},{}"),
    "records.json": json.dumps({"note": "x", "runs": ROWS}, indent=1),
    "columns.json": FRAME.to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "nested.jsonl": "\n\n".join(
        json.dumps({"config": row | {"loss": None}, "val": {"loss": row["loss"], "tokens": 5}}) for row in ROWS
    ),
    "results-by-split.json": json.dumps(
        [
            {**row, "loss": None, "results": [{"split": "train", "loss": 9.9}, {"split": "val", "loss": row["loss"]}]}
            for row in ROWS
        ]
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_name_keeps_its_letters_in_every_encoding(tmp_path, encoding):
    # The dash and the euro sign are where cp1252 departs from Latin-1.
    name = "gr\u00f6\u00dfer\u2013caf\u00e9 \u20ac"
    result = read(tmp_path, CLEAN.replace("block", name).encode(encoding))
    assert set(result.runs.variant) == {"prenorm", name}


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
        ("flops,baseline,ours\n1e9,3.7,3.6 (rerun)\n", "row 2: '3.6 (rerun)' in the column 'ours' is not a number"),
        ("flops,z_loss,loss_scale\n1e9,0.5,0.25", "no column for the loss"),
        ('{"flops": 1, "loss": 2, "loss": 3}', "the key 'loss' has two values"),
        ("|flops|loss|\n|-|-|\n|1e9|2.5|\n\nRerun:\n\n|flops|loss|\n|-|-|\n|1e9|2.4|", "several tables of runs"),
        ("|params|tokens|loss|\n|-|-|-|\n|1e6|1e9|2.5|\n\nNew:\n\n|flops|loss|\n|-|-|\n|1e9|2.4|", "tables of runs"),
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


def test_a_column_of_differences_named_delta_is_no_variant(tmp_path):
    (tmp_path / "wide.csv").write_text("size,prenorm,block,delta\nsmall,3.10,3.05,-0.05\nlarge,2.80,2.76,-0.04\n")
    assert set(analysis.fit(tmp_path / "wide.csv").runs.variant) == {"prenorm", "block"}


@pytest.mark.parametrize(("other", "baseline"), [("PreNorm", "prenorm"), ("Baseline", "baseline")])
def test_pre_ln_beside_another_baseline_is_a_variant_of_its_own(tmp_path, other, baseline):
    table = CLEAN.replace("prenorm", other).replace("block", "Pre-LN")
    assert list(read(tmp_path, table).multipliers.index) == ["Pre-LN"]
    assert list(read(tmp_path, table, baseline="pre-ln").multipliers.index) == [baseline]


def test_a_loss_that_reads_nan_has_diverged_and_a_blank_one_has_not(tmp_path):
    lost = read(tmp_path, CLEAN.replace("1.909", "NaN").replace("1.875", "")).to_dict()["lost_runs"]
    assert [run["status"] for run in lost] == ["diverged", "no loss"]
