//! Compare-and-swap, and fetch-and-add.

use softverbs_device::*;

use super::{outcome, refusal};
use crate::departures::Departure;
use crate::rig::{EVERY_RIGHT, Rig};

async fn fetch_and_add_gives_the_old_value_and_wraps(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let (old, words) = (rig.a.buffer(8), rig.b.buffer(24));
    for (add, before, after) in [(0x0102, 0, 0x0102), (u64::MAX, 0x0102, 0x0101)] {
        a.post(
            1,
            Operation::FetchAdd {
                remote: words.remote(8),
                add,
            },
            &old.all(),
        );
        let done = a.sent().await;
        assert_eq!(
            (outcome(done), done.opcode),
            ((1, Status::Success), CompletionOpcode::FetchAdd)
        );
        assert_eq!((done.byte_len, old.word(0)), (8, before));
        assert_eq!([0, 1, 2].map(|index| words.word(index)), [0, after, 0]);
    }
}

async fn compare_and_swap_stores_only_on_a_match(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let (old, word) = (rig.a.buffer(8), rig.b.buffer(8));
    word.write(0, &5_u64.to_ne_bytes());
    for (compare, after) in [(4, 5), (5 << 56, 5), (5, 0x0a0b)] {
        a.post(
            1,
            Operation::CompareSwap {
                remote: word.remote(0),
                compare,
                swap: 0x0a0b,
            },
            &old.all(),
        );
        let done = a.sent().await;
        assert_eq!(
            (outcome(done), done.opcode),
            ((1, Status::Success), CompletionOpcode::CompareSwap)
        );
        assert_eq!((old.word(0), word.word(0)), (5, after));
    }
}

async fn additions_from_several_queue_pairs_each_apply_once(rig: &Rig) {
    let (old, word) = (rig.a.buffer(60 * 8), rig.b.buffer(8));
    let pairs = [(); 3].map(|()| rig.pair(QpType::Rc));
    for index in 0..60 {
        let add = Operation::FetchAdd {
            remote: word.remote(0),
            add: 1,
        };
        pairs[index % 3]
            .0
            .post(index as u64, add, &[old.sge(index * 8..index * 8 + 8)]);
    }
    for index in 0..60 {
        assert_eq!(
            outcome(pairs[index % 3].0.sent().await),
            (index as u64, Status::Success)
        );
    }
    let mut seen: Vec<_> = (0..60).map(|index| old.word(index)).collect();
    seen.sort_unstable();
    assert_eq!((seen, word.word(0)), ((0..60).collect(), 60));
}

async fn a_misaligned_atomic_is_an_invalid_request(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let (old, words) = (rig.a.buffer(8).all(), rig.b.buffer(16));
    let request = SendRequest::new(
        1,
        Operation::FetchAdd {
            remote: words.remote(4),
            add: 1,
        },
        &old,
    );
    match rig.departs(Departure::AtomicAlignmentAtPost) {
        false => assert_eq!(a.submit(request).await, Status::RemoteInvalidRequest),
        true => assert_eq!(refusal(a.try_post(&[request])), Errno::EINVAL),
    }
    assert!(words.is_untouched());
}

async fn an_atomic_needs_its_own_right_and_a_whole_word(rig: &Rig) {
    let plain = rig.b.buffer_with(8, EVERY_RIGHT - Access::REMOTE_ATOMIC);
    for target in [plain, rig.b.buffer(7)] {
        let (a, _b) = rig.pair(QpType::Rc);
        let add = Operation::FetchAdd {
            remote: target.remote(0),
            add: 1,
        };
        assert_eq!(
            a.run(add, &rig.a.buffer(8).all()).await,
            Status::RemoteAccess
        );
        assert!(target.is_untouched());
    }
}

on_every_backend!(
    fetch_and_add_gives_the_old_value_and_wraps,
    compare_and_swap_stores_only_on_a_match,
    additions_from_several_queue_pairs_each_apply_once,
    a_misaligned_atomic_is_an_invalid_request,
    an_atomic_needs_its_own_right_and_a_whole_word,
);
