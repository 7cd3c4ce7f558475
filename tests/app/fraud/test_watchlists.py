import uuid

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.enrollment.enroll import enroll_speaker
from earmark.fraud.watchlists import search_watchlist
from earmark.groups.service import configure_group, read_group
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import EnrollQuery
from earmark.training.job import train_group
from earmark_core.decision.screening import ScreeningTest


def summarize_recordings(enrolled):
    return [(recording["held"], recording["flags"]) for recording in enrolled["recordings"]]


def summarize_result(result):
    return result["decision"], result["reason"], [(item["status"], item["speaker"]) for item in result["watchlists"]]


def test_match_requires_every_watchlist_to_be_clear(neural, new_group, calls):
    customer_clips, fraudster_clips = (sorted((calls / "enrol" / name).iterdir()) for name in ("ls1272", "ls1462"))
    customer_call, fraud_call = (min((calls / "enrol-extra" / name).iterdir()) for name in ("ls1272", "ls1462"))
    watchlist, empty_watchlist = new_group(neural, false_match_rate=0.02), new_group(neural)
    customers = new_group(neural, false_match_rate=0.05)
    watchlist.enroll_speaker("mallory", *fraudster_clips[:2], wait=True)
    customers.enroll_speaker("ana", *customer_clips[:2])
    customers.enroll_speaker("victim", *fraudster_clips[2:], wait=True)
    customers.put(watchlists=[watchlist.name, empty_watchlist.name]).raise_for_status()

    assert summarize_result(customers.identify_speaker(customer_call)) == ("match", None, [("clear", None)] * 2)
    expected_hit = ("inconclusive", "on_watchlist", [("hit", "mallory"), ("clear", None)])
    assert summarize_result(customers.identify_speaker(fraud_call)) == expected_hit
    assert summarize_result(customers.verify_speaker("victim", fraud_call)) == expected_hit

    permissions = {"name": "ivr", "scopes": ["identify"], "groups": [customers.name], "scores": True}
    headers = {"Authorization": f"Bearer {neural.post('/v1/keys', json=permissions).raise_for_status().json()['key']}"}
    response = neural.post(f"{customers.url}/identify", files={"audio": fraud_call.read_bytes()}, headers=headers)
    assert summarize_result(response.json())[2][0] == ("hit", None)

    weak_call, statuses = min((calls / "mobile/ls1462").iterdir()), []
    for rate in (0.5, 1e-6):
        watchlist.put(false_match_rate=rate).raise_for_status()
        statuses.append(customers.identify_speaker(weak_call)["watchlists"][0]["status"])
    assert [status == "hit" for status in statuses] == [True, False], "each watchlist uses its own false_match_rate"

    watchlist.delete().raise_for_status()
    result = customers.identify_speaker(customer_call)
    assert summarize_result(result) == ("inconclusive", "watchlist_unchecked", [("unchecked", None), ("clear", None)])
    assert (result["speaker"], result["watchlists"][0]["cause"]) == (None, "group_not_found")


def test_enrollment_of_a_listed_voice_is_held_until_confirmed(neural, new_group, calls):
    customer_clips, fraudster_clips = (sorted((calls / "enrol" / name).iterdir()) for name in ("ls1272", "ls1462"))
    watchlist = new_group(neural)
    customers = new_group(neural, watchlists=[watchlist.name])
    watchlist.enroll_speaker("mallory", *fraudster_clips[:2], wait=True)

    enrolled = customers.enroll_speaker("victim", *fraudster_clips[2:])
    assert summarize_recordings(enrolled) == [(True, ["on_watchlist"])] * 2
    assert [recording["speaker"] for recording in customers.get("/held-recordings")["recordings"]] == ["victim"] * 2
    assert summarize_recordings(customers.enroll_speaker("ana", *customer_clips[:2])) == [(False, [])] * 2
    confirmation_url = f"{customers.url}/speakers/victim/recordings/{enrolled['recordings'][0]['id']}/confirm"
    neural.post(confirmation_url).raise_for_status()
    assert len(customers.get("/held-recordings")["recordings"]) == 1

    watchlist.delete().raise_for_status()
    (recording,) = customers.enroll_speaker("ana", customer_clips[2])["recordings"]
    assert (recording["held"], "watchlist_unchecked" in recording["flags"]) == (True, True)


def test_untrained_speakers_of_a_watchlist_are_hits_and_duplicates(context, voices):
    watchlist_name, group_name = uuid.uuid4().hex, uuid.uuid4().hex
    configure_group(context, Principal(), watchlist_name, GroupSettings(classifiers=[]))
    configure_group(context, Principal(), group_name, GroupSettings(classifiers=[], watchlists=[watchlist_name]))

    def enroll_clips(group, name, paths):
        waveforms = [decode_audio(path.read_bytes()) for path in paths]
        recording = enroll_speaker(context, Principal(), group, name, waveforms, EnrollQuery()).recordings[0]
        return recording.held, recording.flags, recording.sounds_like

    assert enroll_clips(watchlist_name, "mallory", voices["alto"][:2]) == (False, [], None)
    assert enroll_clips(group_name, "victim", voices["alto"][2:]) == (True, ["on_watchlist"], None)
    assert enroll_clips(group_name, "ben", voices["baritone"][:2]) == (False, [], None)
    expected_duplicate = (False, ["sounds_like_another_speaker"], "mallory")
    assert enroll_clips(watchlist_name, "trudy", voices["alto"][2:]) == expected_duplicate

    train_group(context, read_group(context, watchlist_name).id)
    tests = [ScreeningTest(decode_audio(voices["alto"][0].read_bytes()).get_utterance(), 1.0)]
    result, _ = search_watchlist(context, watchlist_name, tests, excluded_name="mallory")
    assert result.speaker == "trudy", "the speaker's own entry, which has this clip, must not hide the duplicate"
