import io
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from gtd_jax.checks import machine
from gtd_jax.features import hashed_tile_coding
from gtd_jax.problems import from_stream

ROWS = 120
COUNT = np.arange(ROWS)
TABLE = pd.DataFrame({"light": np.sin(COUNT / 5), "heat": np.cos(COUNT / 7)}).round(3)
WHEN = pd.date_range("2021-03-10", periods=ROWS, freq="5h")  # from 10 March to 3 April
NIGHT = pd.date_range("2021-03-01 23:00", periods=ROWS, freq="min")
SWAPPED = [*range(50), 51, 50, *range(52, ROWS)]
CLEAN = from_stream(TABLE.to_numpy(), TABLE.light.to_numpy(), 0.5)


def saved(table, index=False, **options):
    return pd.read_csv(io.StringIO(table.to_csv(index=index)), **options)


def assert_clean(table, cumulants="light", **options):
    stream = from_stream(table, cumulants, 0.5, **options)
    assert stream.sensors == ("light", "heat")
    assert stream.identity == CLEAN.identity


def assert_order_is_checked(table, **options):
    assert_clean(table, **options)
    with pytest.raises(ValueError, match=r"time order.*reverse the rows"):
        from_stream(table[::-1], "light", 0.5, **options)
    with pytest.raises(ValueError, match="time order, but row 51 "):
        from_stream(table.iloc[SWAPPED], "light", 0.5, **options)


FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.%f+01:00",
    "%Y/%m/%d %H:%M",
    "%d/%m/%Y %H:%M",
    "%d.%m.%y %H:%M:%S",
    "%m/%d/%Y %I:%M %p",
    "%m-%d-%y %H:%M",
    "%H:%M %d/%m/%Y",
    "%a %d/%m/%Y, %H:%M",
    "%d-%b-%Y %H:%M",
    "%B %d, %Y %H:%M",
]
TIMES = {
    **{form: WHEN.strftime(form) for form in FORMATS},
    "datetime64": WHEN,
    "zoned": WHEN.tz_localize("UTC").tz_convert("Europe/Berlin"),
    "periods": WHEN.to_period("h"),
    "dates": pd.date_range("2021-03-01", periods=ROWS).date,
    "categories": pd.Categorical(WHEN.strftime("%d/%m/%Y %H:%M")),
    "timedeltas": WHEN - WHEN[0],
    "timedeltas as text": (WHEN - WHEN[0]).astype(str),
    "hours": [f"{n}:30:00" for n in COUNT],
    "minutes": [f"{n}:30.5" for n in COUNT],
    "minutes, then hours": [f"{n // 60}:{n % 60:02d}:30.5".removeprefix("0:") for n in COUNT],
    "midnight": NIGHT.strftime("%H:%M:%S"),
    "midnight as objects": NIGHT.time,
    "twelve hours": NIGHT.strftime("%I:%M %p"),
}


@pytest.mark.parametrize("form", TIMES)
def test_times_are_checked_in_any_form_and_any_place(form):
    table = TABLE.assign(when=TIMES[form])
    for placed in table, table.set_index("when").rename_axis(None):
        assert_clean(placed)
        with pytest.raises(ValueError, match="time order"):
            from_stream(placed[::-1], "light", 0.5)
        with pytest.raises(ValueError, match="time order, but row 51 "):
            from_stream(placed.iloc[SWAPPED], "light", 0.5)
    with pytest.raises(ValueError, match="time order"):
        from_stream(TABLE.to_numpy(), TABLE.light, 0.5, times=TIMES[form][::-1])


@pytest.mark.parametrize("header", ["time", "Time (s)", "time_ms", "timeStamp", "unix time"])
def test_a_header_tells_that_numbers_are_times(header):
    assert_order_is_checked(TABLE.assign(**{header: COUNT / 4}))
    assert_order_is_checked(TABLE.set_axis(pd.Index(COUNT, name=header)))


@pytest.mark.parametrize(
    "columns",
    [
        {"Date": WHEN.strftime("%d/%m/%Y"), "Time": WHEN.strftime("%H:%M")},
        {"Time": WHEN.time, "Date": WHEN.date},
        {"Time": 100 * WHEN.hour, "Date": WHEN.strftime("%Y%m%d").astype(int)},
        {"timestamp": WHEN, "time": COUNT * 18_000.0},
        {"start": WHEN, "end": WHEN + pd.Timedelta("1h")},
    ],
)
def test_several_columns_make_one_time(columns):
    table = TABLE.assign(**columns)
    assert_order_is_checked(table)
    assert_order_is_checked(table, times=list(columns))
    assert_order_is_checked(table.set_index(list(columns)))
    assert from_stream(table, table, 0.5).identity == from_stream(TABLE, TABLE, 0.5).identity


def test_one_format_holds_for_a_whole_column():
    days = pd.Series(pd.date_range("2021-03-01", periods=ROWS).strftime("%d/%m/%y"))
    with pytest.raises(ValueError, match="time order"):
        from_stream(TABLE.assign(date=sorted(days)), "light", 0.5)
    with pytest.raises(ValueError, match=r"row 20 .*'03/21/21', which is no time in the format"):
        from_stream(TABLE.assign(date=days.replace("21/03/21", "03/21/21")), "light", 0.5)


def test_a_clock_that_is_reset_has_not_passed_midnight():
    with pytest.raises(ValueError, match=r"row 60 .* have no dates"):
        from_stream(TABLE.assign(time=[f"{n % 60 // 3}:00" for n in COUNT]), "light", 0.5)


def test_recordings_in_one_table_and_times_of_the_cumulants_are_checked():
    units = pd.MultiIndex.from_product([[1, 2], WHEN[: ROWS // 2]])
    with pytest.raises(ValueError, match=r"row 60 of the index.*in ends="):
        from_stream(TABLE.set_axis(units), "light", 0.5)
    backwards = TABLE.set_axis(WHEN[::-1])
    for cumulants in backwards.light, backwards, backwards.reset_index():
        with pytest.raises(ValueError, match="time order"):
            from_stream(TABLE.to_numpy(), cumulants, 0.5)
    with pytest.raises(ValueError, match="time order"):
        from_stream(backwards.light, TABLE.light.to_numpy(), 0.5)


@pytest.mark.parametrize("index", [COUNT / 4, COUNT + 1_600_000_000, pd.Index(COUNT, name="step")])
def test_numbers_in_the_index_may_be_times(index):
    assert_order_is_checked(TABLE.set_axis(index))


@pytest.mark.parametrize("labels", [COUNT[::-1], COUNT % 50, [f"run-{n % 7:04d}" for n in COUNT]])
def test_row_labels_are_no_times(labels):
    assert_clean(TABLE.set_axis(labels))


def test_a_saved_index_is_no_sensor():
    once = saved(TABLE, index=True)
    trailing = pd.read_csv(io.StringIO(TABLE.to_csv(index=False, lineterminator=",\n")))
    for table in once, saved(once, index=True), TABLE.reset_index(), trailing:
        assert_clean(table)
        assert from_stream(table, table.columns, 0.5).predictions == 2
        assert from_stream(table, table.columns.drop("heat"), 0.5).sensors == ("light", "heat")
        assert from_stream(table, table, 0.5).predictions == 2
    assert_order_is_checked(saved(TABLE.set_axis(WHEN), index=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"t": COUNT / 10},
        {"elapsed_s": COUNT / 10},
        {"sample id": 3 * COUNT},
        {"n": COUNT + 1},
        {"index": 2 * COUNT},
        {"recorded": COUNT * 0.5 + 1.6e9},
        {"Unnamed: 0": COUNT / 10},
        {"year": WHEN.year, "month": WHEN.month, "day": WHEN.day, "hour": WHEN.hour},
    ],
)
def test_what_may_be_a_clock_must_be_declared(columns):
    table = pd.DataFrame({**columns, **TABLE})
    with pytest.raises(ValueError, match="may be times or row numbers") as refusal:
        from_stream(table, "light", 0.5)
    assert str(list(columns)) in str(refusal.value)
    assert_order_is_checked(table, times=list(columns))
    assert from_stream(table, "light", 0.5, sensors=table.columns).sensors == tuple(table)


def test_readings_that_look_a_little_like_clocks_are_sensors():
    table = TABLE.assign(
        T=TABLE.heat, hour=WHEN.hour, odometer=COUNT, lap_time=TABLE.light, index=0.5
    )
    assert from_stream(table, "light", 0.5).sensors == tuple(table)
    assert from_stream(pd.DataFrame({"level": COUNT}), "level", 0.5).sensors == ("level",)


def test_a_reading_that_is_called_time_is_not_dropped_in_silence():
    table = TABLE.assign(date=WHEN, time=TABLE.heat)
    for options in {}, {"times": "date"}:
        with pytest.raises(ValueError, match=r"'time'.*sensors="):
            from_stream(table, "light", 0.5, **options)
    assert from_stream(table, "light", 0.5, sensors=["time"]).sensors == ("time",)


def test_a_column_that_is_passed_as_the_times_is_no_sensor():
    table = TABLE.assign(zeit=COUNT / 4)
    assert_clean(table, times=table.zeit)
    assert from_stream(table, table, 0.5, times=table.zeit).predictions == 2
    assert from_stream(table, ["zeit", "heat"], 0.5, times="zeit").predictions == 1
    assert_order_is_checked(table.set_index("zeit"), times="zeit")
    assert_clean(TABLE.assign(time=COUNT / 4), times=COUNT / 4)


def test_sensors_choose_and_order_the_columns():
    table = TABLE.assign(remark="fine", power=TABLE.light)[["heat", "remark", "power", "light"]]
    assert_clean(table, "power", sensors=["light", "heat"])
    stream = from_stream(TABLE, TABLE.columns, 0.5, sensors=["heat"])
    np.testing.assert_array_equal(stream.observations, CLEAN.observations[:, 1:])
    np.testing.assert_array_equal(stream.cumulants, CLEAN.observations)


def test_any_header_names_a_column():
    both = from_stream(TABLE, TABLE, 0.5).identity
    numbered = pd.DataFrame(np.column_stack([COUNT, TABLE]))
    nested = TABLE.set_axis(pd.MultiIndex.from_product([["arm"], TABLE.columns]), axis=1)
    for headers in [1, 2], (1, 2), range(1, 3), np.array([1, 2]), numbered.columns[1:]:
        assert from_stream(numbered, headers, 0.5, times=0).identity == both
    assert from_stream(nested, nested.columns, 0.5).identity == both
    assert from_stream(nested, ("arm", "light"), 0.5).identity == CLEAN.identity
    assert from_stream(numbered, 1, 0.5, times=0).identity == CLEAN.identity
    assert_clean(TABLE.rename(columns=" {} ".format))
    flags = from_stream(numbered, (COUNT % 2).tolist(), 0.5, times=0)
    np.testing.assert_array_equal(flags.cumulants, COUNT % 2)


def test_other_kinds_of_table_are_read_like_a_dataframe():
    def kinds(table):
        values = xr.DataArray(table.set_index("time"))
        return table.to_dict("list"), table.to_dict("records"), table.to_records(), values

    for table in kinds(TABLE.assign(time=WHEN)):
        assert_clean(table)
    for table in kinds(TABLE.assign(time=WHEN[::-1])):
        with pytest.raises(ValueError, match="time order"):
            from_stream(table, "light", 0.5)


@pytest.mark.parametrize(("library", "kind"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_tables_of_other_libraries(library, kind):
    make = getattr(pytest.importorskip(library), kind)
    columns = TABLE.to_dict("list")
    table = make(columns | {"when": list(WHEN.to_pydatetime())})
    assert_clean(table)
    assert_clean(table, table["light"])
    with pytest.raises(ValueError, match="time order"):
        from_stream(make(columns | {"when": list(WHEN.to_pydatetime()[::-1])}), "light", 0.5)
    with pytest.raises(ValueError, match="row 119, column 'count'"):
        from_stream(make(columns | {"count": [1] * (ROWS - 1) + [None]}), "light", 0.5)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize("times", [WHEN, WHEN.strftime("%d/%m/%Y %H:%M"), COUNT / 4])
def test_the_back_ends_of_pandas(backend, times):
    if backend == "pyarrow":
        pytest.importorskip("pyarrow")
    table = TABLE.assign(time=times)
    assert_order_is_checked(saved(table, index=True, dtype_backend=backend))
    assert_order_is_checked(table.convert_dtypes(dtype_backend=backend))


def test_a_masked_value_is_missing():
    masked = np.ma.masked_array(TABLE.to_numpy(), np.zeros(TABLE.shape, bool))
    assert from_stream(masked, masked[:, 0], 0.5).identity == CLEAN.identity
    masked[7, 1] = np.ma.masked
    for observations, cumulants in [
        (masked, TABLE.light),
        (list(masked), TABLE.light),
        (TABLE, masked[:, 1]),
        ({"light": masked[:, 0], "heat": masked[:, 1]}, "light"),
    ]:
        with pytest.raises(ValueError, match=r"row 7, .*Fill the gaps"):
            from_stream(observations, cumulants, 0.5)


def test_empty_rows_below_a_table_are_no_gap():
    text = TABLE.assign(time=WHEN).to_csv(index=False)
    assert_clean(pd.read_csv(io.StringIO(text + ",,\n,,\n")))
    with pytest.raises(ValueError, match="row 120, column 'light'"):
        from_stream(pd.read_csv(io.StringIO(text + ",,2022-01-01\n")), "light", 0.5)


def test_rows_that_end_in_a_separator_get_a_remedy_that_works():
    text = "time,light,heat\n" + "".join(f"{n},{a},{b},\n" for n, a, b in TABLE.itertuples())
    with pytest.raises(ValueError, match="index_col=False"):
        from_stream(pd.read_csv(io.StringIO(text)), "light", 0.5)
    assert_clean(pd.read_csv(io.StringIO(text), index_col=False))


def with_heat(cell, row=7):
    return TABLE.assign(heat=TABLE.heat.astype(object).mask(row == COUNT, cell))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (saved(TABLE.assign(time=WHEN)[:0]), "no rows"),
        (TABLE.assign(valve=["on", "off"] * 60), "'valve' holds 'on'. The column holds no numbers"),
        (TABLE.assign(heat="0,5"), "decimal=','"),
        (TABLE.assign(heat="5 m"), "'heat' holds '5 m'. Write it as a plain number"),
        (TABLE.assign(spare=np.nan, power=1), "'spare' holds nan. The column is empty"),
        (with_heat(np.nan, row=0), "drop the first rows"),
        (with_heat("ERR"), "na_values="),
        (with_heat(np.inf), "Replace that value"),
        (with_heat(1e300), "Rescale"),
        (saved(TABLE, sep=";"), "sep="),
        (pd.concat([TABLE, TABLE], axis=1), "2 columns have it"),
        ("sensors.csv", "read_csv"),
    ],
)
def test_a_refusal_names_its_cause(table, message):
    with pytest.raises(ValueError, match=message):
        from_stream(table, "light", 0.5)


@pytest.mark.parametrize(
    "discounts",
    [TABLE.heat > 0, np.full(ROWS - 1, 0.5), np.full((ROWS, 2), 0.5), "heat", lambda row: 0.5],
)
def test_a_discount_for_each_row_is_refused(discounts):
    with pytest.raises(ValueError, match="cannot vary by row"):
        from_stream(TABLE, "light", discounts)


def test_discounts_go_with_their_cumulants():
    named = {"heat": 0.8, "light": 0.5}
    for discounts in named, pd.Series(named):
        assert from_stream(TABLE, TABLE, discounts).discounts.tolist() == [0.5, 0.8]
    assert from_stream(TABLE, np.ones((ROWS, ROWS)), np.full(ROWS, 0.5)).predictions == ROWS


@pytest.mark.parametrize(
    ("shape", "predictions", "features", "message"),
    [
        ((10**6, 10**3), 1, None, "observations of shape"),
        ((10**5, 1), 2000, None, "returns of shape"),
        ((ROWS, 1), 100, hashed_tile_coding([0], [1], size=2**20), "initial weights of shape"),
        ((ROWS, 1), 1, lambda row: jnp.tile(row, 2**19), "checking the features"),
    ],
)
def test_a_stream_that_cannot_fit_is_refused_before_it_is_allocated(
    monkeypatch, shape, predictions, features, message
):
    monkeypatch.setattr(machine, "memory", lambda: 2e8)
    rows = np.broadcast_to(np.float32(0.5), shape)
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        from_stream(rows, rows[:, 0], np.full(predictions, 0.5), features=features)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e7
