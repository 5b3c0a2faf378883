//! What a fabric's processes share without a lock, in every order that loom can find for them.

use std::sync::Arc;

use softverbs_device::{GidType, QpType};
use softverbs_interleave::{model, spawn};

use super::letterbox::{Letter, Posted};
use super::loopback::Loopback;
use super::{Board, Member, Quota, Roster, SharedBoard};
use crate::FindingKind;
use crate::link::{Frame, Hop, Link, Slot};
use crate::memory::Mapped;
use crate::report::{Journal, Recorder};
use crate::time::MILLISECOND;
use crate::wire::{Class, Header, Opcode, Packet, Position};
use crate::world::{Change, ChangeKind};

/// Members join one after another, and none dies.
#[derive(Debug)]
struct Immortals;

impl Roster for Immortals {
    fn try_claim(&self, _slot: Slot) -> bool {
        true
    }

    fn is_alive(&self, _slot: Slot) -> bool {
        true
    }

    fn exclusively(&self, work: &mut dyn FnMut()) {
        work();
    }
}

fn board() -> SharedBoard {
    Arc::new(Mapped::<Board>::private())
}

fn join(board: &SharedBoard) -> Arc<Member> {
    Arc::new(Member::join(board.clone(), Box::new(Immortals), 0, 1).unwrap())
}

fn frame(sender: &Member, receiver: &Member, header: Header) -> Frame<'static> {
    let hop = Hop {
        network: Default::default(),
        kind: GidType::RoceV2,
        global: true,
        sl: 0,
        from: 0,
        to: 0,
        sender: sender.slot,
        receiver: receiver.slot,
    };
    Frame {
        hop,
        header,
        payload_length: 0,
        qp_number: 0,
        lost: None,
        corrupt_bit: None,
    }
}

#[test]
fn a_letter_is_seen_whole_or_its_reader_is_woken() {
    const LETTER: Letter = Letter {
        sent_at: 1,
        words: [7; _],
    };
    model(|| {
        let board = board();
        let letterbox = &board.processes[0].letterbox;
        letterbox.open();
        let shared = board.clone();
        let posting = spawn(move || shared.processes[0].letterbox.post(&LETTER));
        letterbox.close();
        let seen = letterbox.peek();
        assert!(seen.is_none_or(|letter| letter == LETTER), "{seen:?}");
        assert!(posting.join().unwrap() != Posted::WillBeSeen || seen.is_some());
    });
}

#[test]
fn a_sleeper_gets_letters_and_datagrams_in_the_order_sent() {
    const PACKETS: u32 = 6;
    let board = board();
    let (sender, receiver) = (join(&board), join(&board));
    let [mut near, mut far] = [&sender, &receiver].map(|it| Loopback::bind(it.clone(), 1).unwrap());
    let letterbox = &receiver.process().letterbox;
    let mut now = 0;
    for count in 1..=PACKETS {
        for acks in 0..1 << count {
            letterbox.open();
            for psn in 0..count {
                let header = Header {
                    opcode: Opcode::new(
                        QpType::Rc,
                        [Class::ReadResponse, Class::Acknowledge][acks >> psn & 1],
                        Position::Only,
                    ),
                    psn,
                    ..Header::default()
                };
                near.send(&frame(&sender, &receiver, header), 0, &mut |_| true);
                near.flush();
            }
            assert_eq!(letterbox.peek().is_some(), acks > 0);
            letterbox.close();
            let mut arrived = Vec::new();
            // As the progress thread does: one look, and more only while the socket is readable.
            loop {
                now += MILLISECOND;
                far.receive(now, &mut |_, bytes| {
                    arrived.push(Packet::decode(bytes.unwrap()).unwrap().header.psn)
                });
                if far.socket.peek(&mut [0]).is_err() {
                    break;
                }
            }
            assert_eq!(arrived, Vec::from_iter(0..count), "{acks:b}");
        }
    }
}

#[test]
fn a_receiver_never_takes_more_than_was_offered_and_ends_level() {
    model(|| {
        let board = board();
        let bind = |member| Loopback::bind(member, 1).unwrap();
        let member = join(&board);
        let mut receiver = bind(member.clone());
        let senders = [join(&board), join(&board)].map(|sender| {
            let frame = frame(&sender, &member, Header::default());
            let mut link = bind(sender);
            spawn(move || {
                link.send(&frame, 0, &mut |_| true);
                link.flush();
            })
        });
        let (process, mut taken) = (member.process(), 0);
        let mut receive = || {
            receiver.receive(0, &mut |_, packet| assert!(packet.is_ok()));
            let before = std::mem::replace(&mut taken, process.taken());
            assert!((before..=process.offered()).contains(&taken));
        };
        receive();
        senders
            .into_iter()
            .for_each(|sender| sender.join().unwrap());
        (0..3).for_each(|_| receive());
        assert_eq!(taken, process.offered());
    });
}

#[test]
fn quota_that_is_taken_and_given_back_at_once_adds_up() {
    model(|| {
        let board = board();
        let (giver, taker) = (join(&board), join(&board));
        assert!(giver.take(0, Quota::Qp, 2, 3));
        let giving = spawn(move || giver.give_back(0, Quota::Qp, 2));
        assert!(taker.take(0, Quota::Qp, 1, 3));
        giving.join().unwrap();
        assert_eq!(
            board.usage[0][Quota::Qp as usize].load(std::sync::atomic::Ordering::Relaxed),
            1
        );
    });
}

#[test]
fn a_change_is_seen_whole_or_not_at_all() {
    const CHANGE: Change = Change {
        kind: ChangeKind::ALL[0],
        port: 1,
        to: Some(2),
        start: 3,
        end: 4,
    };
    model(|| {
        let board = board();
        let shared = board.clone();
        let adding = spawn(move || shared.add_change(CHANGE, None));
        let version = board
            .changes_version
            .load(std::sync::atomic::Ordering::Acquire);
        let seen = board.changes();
        assert!(
            seen == [CHANGE] || seen.is_empty() && version == 0,
            "{seen:?}"
        );
        assert!(adding.join().unwrap());
    });
}

#[test]
fn a_qp_is_never_given_the_cause_of_another_that_shares_its_entry() {
    model(|| {
        let board = board();
        board.remark(1, "ab", 0);
        let shared = board.clone();
        let remarking = spawn(move || shared.remark(1 + 251, "xy", 0));
        let cause = board.latest_remark(&[1], 0);
        assert!(matches!(cause.as_deref(), None | Some("ab")), "{cause:?}");
        remarking.join().unwrap();
        assert_eq!(board.latest_remark(&[1 + 251], 0).unwrap(), "xy");
    });
}

#[test]
fn findings_that_come_at_once_are_folded_and_never_read_half_made() {
    model(|| {
        let journal = Arc::new(Mapped::<Journal>::private());
        let recorder = || Recorder::new(vec![journal.clone()], None, "a");
        let listed = || {
            Vec::from_iter(
                journal
                    .report()
                    .findings
                    .into_iter()
                    .map(|it| (it.message, it.count)),
            )
        };
        let other = recorder();
        let noting = spawn(move || other.note(FindingKind::PacketLost, "ab"));
        recorder().note(FindingKind::PacketLost, "ab");
        let early = listed();
        assert!(
            early.iter().all(|(message, _)| message == "ab"),
            "{early:?}"
        );
        noting.join().unwrap();
        assert_eq!(listed(), [("ab".to_owned(), 2)]);
    });
}
