//! Reading pgoutput's messages. The end-to-end tests have real ones; these are the orders and faults that a
//! server cannot be made to send.

#[path = "support/pgoutput.rs"]
mod pgoutput;

use pgmi_wire::internal::{Form, Stop};
use pgmi_wire::{Cell, Change, Decoder, Lsn, Message};
use pgoutput::*;

/// A word for each message of the frames, or for each row, and then why the stream stopped.
fn transcode(messages: &[Vec<u8>], limit: Option<Lsn>) -> String {
    let (frames, stop) = feed(messages.iter().map(Vec::as_slice), Form::Binary, limit);
    let (mut decoder, mut words) = (Decoder::new(), Vec::new());
    decoder.push(&frames);
    while let Some(message) = decoder.next_message().unwrap() {
        match message {
            Message::Change(change @ Change::Batch(_)) => {
                for (operation, row) in change.decode().unwrap().iter() {
                    let cells = row.cells().map(|cell| match cell {
                        Cell::Value(value) => char::from(b'0' + value[3]),
                        Cell::Null => 'n',
                        Cell::Unchanged => 'u',
                    });
                    words.push(format!(
                        "{operation:?}:{}:{}",
                        change.relations()[0].name,
                        String::from_iter(cells)
                    ));
                }
            }
            Message::Change(_) => words.push("truncate".into()),
            Message::StreamAbort { subxid, .. } => words.push(format!("abort:{subxid}")),
            Message::Commit(commit) if commit.streamed_xid.is_some() => {
                words.push(format!(
                    "commit:{:?}",
                    Vec::from_iter((10..20).filter(|&xid| commit.keeps(xid)))
                ));
            }
            Message::Commit(_) => words.push("commit".into()),
            _ => {}
        }
    }
    words.extend(stop.map(|stop| match stop {
        Stop::Malformed(_) => "malformed".to_owned(),
        other => format!("{other:?}"),
    }));
    words.join(" ")
}

#[test]
fn each_sequence_gives_its_changes_or_its_stop() {
    let t = || relation(1, "t", b'd', "kc");
    let whole = |inside: Vec<Vec<u8>>| [vec![begin(50)], inside, vec![commit(50)]].concat();
    let insert = |cells: &str| row(b'I', 1, &[(b'N', cells)]);
    let cases: Vec<(Vec<Vec<u8>>, &str)> = vec![
        (whole(vec![]), ""),
        (whole(vec![logical("other")]), ""),
        (whole(vec![logical("pgmi")]), "commit"),
        (whole(vec![t(), insert("1n"), truncate(1)]), "Insert:t:1n truncate commit"),
        (whole(vec![t(), row(b'U', 1, &[(b'N', "1u")])]), "Update:t:1uu commit"),
        (whole(vec![t(), row(b'U', 1, &[(b'K', "1n"), (b'N', "23")])]), "Update:t:231 commit"),
        (
            whole(vec![relation(1, "t", b'f', "kk"), row(b'D', 1, &[(b'O', "1n")])]),
            "Delete:t:1n commit",
        ),
        // A root that is FULL, over a partition that logs only its key.
        (
            whole(vec![
                relation(1, "t", b'f', "kk"),
                relation(2, "leaf", b'd', "kc"),
                row(b'D', 1, &[(b'O', "1n")]),
            ]),
            "Delete:t: commit",
        ),
        (
            whole(vec![t(), relation(2, "leaf", b'f', "kk"), row(b'D', 1, &[(b'K', "12")])]),
            "Delete:t:1 commit",
        ),
        (
            whole(vec![t(), insert("1t")]),
            r#"NeedsText { schema: "public", table: "t", column: None }"#,
        ),
        (
            whole(vec![relation(1, "t", b'd', "kx"), insert("12")]),
            r#"NeedsText { schema: "public", table: "t", column: Some("x") }"#,
        ),
        (whole(vec![insert("12")]), "malformed"),
        (whole(vec![t(), insert("1")]), "malformed"),
        (whole(vec![t(), insert("1s")]), "malformed"),
        (vec![commit(50)], "malformed"),
        // 12 gets its abort, and 13 does not.
        (
            [
                block(10, &[(10, t()), (11, insert("11")), (12, insert("22")), (13, insert("33"))]),
                vec![abort(10, 12), abort(10, 19), abort(77, 77), stream_commit(10, 50)],
            ]
            .concat(),
            "Insert:t:11 Insert:t:22 Insert:t:33 abort:12 commit:[10, 11]",
        ),
        (
            [block(10, &[(10, t()), (UNKNOWN_XID, insert("11"))]), vec![stream_commit(10, 50)]]
                .concat(),
            "Insert:t:11 NeedsWholeTransaction(Lsn(51))",
        ),
        ([block(10, &[]), vec![stream_commit(10, 50)]].concat(), ""),
        (
            [block(10, &[(10, t())]), vec![stream_commit(10, 40)], whole(vec![insert("12")])]
                .concat(),
            "Insert:t:12 commit",
        ),
        (
            [block(10, &[(10, t())]), vec![abort(10, 10)], whole(vec![insert("12")])].concat(),
            "malformed",
        ),
        // A description that came later outlasts that of a transaction which commits later.
        (
            [
                block(10, &[(10, t())]),
                whole(vec![relation(1, "new", b'd', "kc")]),
                vec![stream_commit(10, 55)],
                whole(vec![insert("12")]),
            ]
            .concat(),
            "Insert:new:12 commit",
        ),
        (vec![begin(60)], "ReachedLimit"),
        ([block(10, &[]), vec![stream_commit(10, 60)]].concat(), "ReachedLimit"),
    ];
    for (at, (messages, expected)) in cases.iter().enumerate() {
        assert_eq!(transcode(messages, Some(Lsn(60))), *expected, "case {at}");
    }
}

#[test]
fn a_message_that_is_cut_short_or_has_a_wrong_byte_gives_an_error_or_readable_frames() {
    let messages = sample();
    assert!(transcode(&messages, None).ends_with("commit:[10, 11]"));
    for (at, message) in messages.iter().enumerate() {
        for place in 0..message.len() {
            let mut damaged = messages.clone();
            damaged[at].truncate(place);
            assert!(
                transcode(&damaged, None).ends_with("malformed"),
                "message {at}, cut at {place}"
            );
            damaged[at] = message.clone();
            damaged[at][place] ^= 0x41;
            let (frames, _) = feed(damaged.iter().map(Vec::as_slice), Form::Binary, None);
            read_all(&frames);
        }
    }
}
