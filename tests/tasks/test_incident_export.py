import json
import re
import zipfile
from datetime import date, datetime

import pytest

from grpo_jax.data import cache as cache_folders
from grpo_jax.data import dates
from grpo_jax.data.dates import read_date
from grpo_jax.tasks.incidents.desk import Event, is_open_state
from grpo_jax.tasks.incidents.log import COLUMNS, locate, read_incidents, read_times
from grpo_jax.types import InputError

LABELS = ["Number", "Updated", "State", "Priority", "Assignment group", "Assigned to", "Caller"]
UPDATES = [(2, "New"), (13, "Active"), (13, "Closed")]
CLEAN = {
    "A1": [
        Event(f"2016-03-{day:02} 14:05:00", state, "High", "Desk", "Zoë", "Cy", "Mail")
        for day, state in UPDATES
    ]
}


def rows(spelling="%Y-%m-%d %H:%M"):
    times = [datetime(2016, 3, day, 14, 5).strftime(spelling) for day, _ in UPDATES]
    rest = ["2 - High", "Desk", "Zoë", "Cy", "Mail"]
    return [["A1", time, state, *rest] for time, (_, state) in zip(times, UPDATES, strict=True)]


def table(body, header=COLUMNS):
    return "\n".join(map(";".join, [header, *body]))


def read(folder, text, name="log.csv"):
    (folder / name).write_text(text, "utf-8")
    return read_incidents(locate(str(folder)))


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%m-%d-%Y %H:%M:%S",
        "%d.%m.%Y, %H:%M",
        "%d.%m.%Y %H.%M",
        "%d.%m.%Y %I.%M.%S %p",
        "%Y/%m/%d %H:%M",
        "%d-%b-%y %H:%M",
        "%A, %B %d, %Y at %I:%M %p",
        "%Y-%m-%dT15:%M:00.000+01:00",
        "%Y-%m-%d 15:%M GMT+1",
        "%Y-%m-%d %H:%M UTC",
    ],
)
def test_every_spelling_of_a_date_gives_the_same_log(tmp_path, spelling):
    assert read(tmp_path, table(rows(spelling))) == CLEAN


@pytest.mark.parametrize(
    "text", ["42442.5868055556", "42442,586806", "1457877900", "1457877900000", "1457877900000.0"]
)
def test_a_date_may_be_a_number(text):
    assert set(read_date(text)) == {datetime(2016, 3, 13, 14, 5)}


@pytest.mark.parametrize(
    "text",
    ["", "March 2016", "13 March", "14:05", "2016-13-03", "31/2/2016", "2016-03-13 9:00 CST"],
)
def test_no_part_of_a_date_is_made_up(text):
    assert read_date(text) == (None, None, None)


def test_a_list_export_has_labels_and_the_newest_first(tmp_path):
    assert read(tmp_path, table(rows()[::-1], [*LABELS, "Category"]), "LOG.CSV") == CLEAN


def test_an_export_from_the_api_may_be_zipped(tmp_path):
    names = ["number", "sys_updated_on", *COLUMNS[2:]]
    result = [dict(zip(names, row, strict=True)) for row in rows()]
    result[0] |= {"state": "1", "assigned_to": {"display_value": "Zoe\u0308", "link": "x"}}
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("incident.json", json.dumps({"result": result}))
        archive.writestr("__MACOSX/._incident.json", "")
    assert read_incidents(locate(str(tmp_path))) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (re.sub("New|Active|Closed", "7", table(rows())), "line 2: .* in the state '7'. Export"),
        (table(rows("%y-%m-%d %H:%M")), "line 2: .* may be day first or year first"),
        (table(rows("%d.%m.%y %H:%M")), "line 2: .* may be day first or year first"),
        (table(rows("%y%m%d%H%M%S")), "line 2: sys_updated_at is '160302140500'"),
        (table(rows("%B %Y")), "line 2: sys_updated_at is 'March 2016'"),
        (json.dumps(dict.fromkeys(COLUMNS, ("A1",))), "line 1: number is not text"),
    ],
)
def test_what_cannot_be_known_is_placed(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_workbook_is_called_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "incident.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "")
    with pytest.raises(InputError, match="is a workbook"):
        list(read_incidents(tmp_path / "incident.xlsx"))


@pytest.fixture
def in_2025(monkeypatch):
    monkeypatch.setattr(dates, "date", type("Date", (), {"today": lambda: date(2025, 1, 1)}))


@pytest.mark.parametrize("spelling", ["%y-%m-%d", "%y/%m/%d", "%d.%m.%y", "%m/%d/%y", "%d-%b-%y"])
def test_a_short_year_is_read_where_one_order_alone_lies_in_the_past(in_2025, spelling):
    days = [datetime(2016, 4, 1), datetime(2016, 3, 31)]
    assert read_times(("f", day.strftime(spelling)) for day in days) == days


@pytest.mark.parametrize("texts", [["16-Mar-31"], ["30-03-31"], ["16-03-31", "31-03-16"]])
def test_a_short_year_is_never_in_the_future(in_2025, texts):
    with pytest.raises(InputError, match=r"f: sys_updated_at is .* Write"):
        read_times(("f", text) for text in texts)


@pytest.mark.parametrize(
    ("is_open", "states"),
    [
        (True, ["New", "Work in Progress", "ON_HOLD", "Awaiting User Info", "Re-opened"]),
        (False, ["Closed Complete", "closed_skipped", "7 - Closed", "Canceled", "Resolved."]),
        (None, ["Geschlossen", "3", "none", "Not resolved", "Pending Closure", "Closed, reopened"]),
    ],
)
def test_a_state_is_open_or_ended_only_if_its_name_says_so(is_open, states):
    assert [is_open_state(state) for state in states] == [is_open] * len(states)


def test_unknown_states_are_named_until_the_user_explains_them(tmp_path):
    text = table(rows()).replace("New", "Neu").replace("Closed", "Zu, erledigt")
    with pytest.raises(InputError, match=r"line 2: .*'Neu' or 'Zu, erledigt'.*data\.states=Neu="):
        read(tmp_path, text)
    file = tmp_path / "log.csv"
    assert read_incidents(file, "neu=New, Zu, erledigt=Closed") == CLEAN
    other = read_incidents(file, "neu=New, Zu, erledigt=On Hold")
    assert other["A1"][-1].state == "On Hold"
    for wrong in ("Neu", "Neu=Offen", "Neu=New,Zu"):
        with pytest.raises(InputError, match="Write OLD=NEW"):
            read_incidents(file, wrong)


def test_a_stray_state_is_named_and_left_out(tmp_path, caplog):
    others = [[f"B{n}", *rows()[0][1:]] for n in range(1000)]
    rest = read(tmp_path, table(rows() + others).replace("Active", "-100"))
    assert rest.pop("A1") == CLEAN["A1"][::2] and len(rest) == 1000
    assert re.search(r"line 3: .*'-100'.* are left out", caplog.text)
    assert read(tmp_path, table(rows() + others).replace("Closed", "-100")) == rest


def test_what_earlier_readers_cached_is_not_served(tmp_path, monkeypatch):
    def cached(text):
        folder = cache_folders.built_once(tmp_path, "a", lambda to: (to / "f").write_text(text))
        return (folder / "f").read_text()

    (tmp_path / "a").mkdir()  # The first release put no version in the name.
    assert (cached("old"), cached("new")) == ("old", "old")
    monkeypatch.setattr(cache_folders, "_READERS_VERSION", 0)
    assert cached("new") == "new"
