//! What every CUDA channel must do, on every kind of GPU.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::ends::{End, GPU, Place, Trip, Way};

/// More than the pinned buffers of a pipe, and more than its outbox.
pub(crate) const PAST_THE_POOL: usize = (9 << 20) + 3;

/// Makes a test of each case for each channel, which calls `$run(way, case)`.
macro_rules! suite {
    ($(#[$meta:meta])* $run:path) => {
        suite!(@way $(#[$meta])* $run, staged Staged);
        suite!(@way $(#[$meta])* $run, gdr Gdr);
        suite!(@way $(#[$meta])* $run, ipc Ipc);
        suite!(@way $(#[$meta])* $run, one_process IpcInOneProcess);
    };
    (@way $(#[$meta:meta])* $run:path, $module:ident $way:ident) => {
        mod $module {
            suite!(@case $(#[$meta])* $run, $way sizes_and_offsets);
            suite!(@case $(#[$meta])* $run, $way every_pair_of_places);
            suite!(@case $(#[$meta])* $run, $way either_stream_may_be_the_later);
            suite!(@case $(#[$meta])* $run, $way mixed_messages);
            suite!(@case $(#[$meta])* $run, $way cancelled_reads);
        }
    };
    (@case $(#[$meta:meta])* $run:path, $way:ident $case:ident) => {
        #[test]
        $(#[$meta])*
        fn $case() {
            $run($crate::ends::Way::$way, $crate::suite::$case);
        }
    };
}

/// Fails if tensors went some other way than the one under test.
pub(crate) fn assert_used(end: &End, way: Way) {
    assert!(
        end.carried_by(way.channel()) > 0,
        "{:?}",
        end.pipe.counters()
    );
    let warnings = end.context.warnings();
    assert!(
        !warnings.iter().any(|warning| warning.contains("cuda-")),
        "{warnings:?}"
    );
}

pub(crate) async fn sizes_and_offsets(end: &mut End) {
    let sizes = [
        0,
        1,
        31,
        4095,
        4097,
        (1 << 20) - 1,
        (1 << 20) + 1,
        PAST_THE_POOL,
    ];
    for (len, offset) in sizes.into_iter().zip([1, 0, 4095, 3, 4096, 511, 65535, 7]) {
        end.round_trip(&[Trip::between(len, Place::Gpu { offset, backlog: 4 })])
            .await;
    }
}

pub(crate) async fn every_pair_of_places(end: &mut End) {
    // The smaller goes with the descriptor when it leaves the host's memory.
    for len in [0, 100, 200_000] {
        let trips = (0..8).map(|bits| {
            let [from, through, to] =
                [1, 2, 4].map(|bit| if bits & bit == 0 { Place::Cpu } else { GPU });
            Trip {
                len,
                from,
                through,
                to,
            }
        });
        end.round_trip(&Vec::from_iter(trips)).await;
    }
}

pub(crate) async fn either_stream_may_be_the_later(end: &mut End) {
    let [idle, busy] = [0, 64].map(|backlog| Place::Gpu { offset: 0, backlog });
    for (from, to) in [(idle, idle), (busy, idle), (idle, busy), (busy, busy)] {
        end.round_trip(&[Trip {
            len: 5000,
            from,
            through: idle,
            to,
        }])
        .await;
    }
}

pub(crate) async fn mixed_messages(end: &mut End) {
    let place = || {
        let gpu =
            (0..5000_u16, 0..6_u8).prop_map(|(offset, backlog)| Place::Gpu { offset, backlog });
        prop_oneof![1 => Just(Place::Cpu), 3 => gpu]
    };
    let len =
        prop_oneof![8 => 0..300_usize, 8 => 0..100_000_usize, 1 => 1_000_000..2_200_000_usize];
    let trip = (len, place(), place(), place());
    let trip = trip.prop_map(|(len, from, through, to)| Trip {
        len,
        from,
        through,
        to,
    });
    let mut runner = TestRunner::new(softverbs_tests::seeded(3));
    for _ in 0..runner.config().cases {
        // Two are under way at once, so that both directions are busy.
        let messages = [(); 2].map(|()| {
            prop::collection::vec(&trip, 0..7)
                .new_tree(&mut runner)
                .unwrap()
                .current()
        });
        let wanted = [
            end.launch(&messages[0]).await,
            end.launch(&messages[1]).await,
        ];
        for (trips, wanted) in messages.iter().zip(&wanted) {
            end.land(trips, wanted).await;
        }
    }
    // More than a pipe fetches at once.
    end.round_trip(
        &[Trip::between(
            999,
            Place::Gpu {
                offset: 1,
                backlog: 0,
            },
        ); 20],
    )
    .await;
}

/// Each read is dropped later than the last, with its buffers, until one gets to its end.
pub(crate) async fn cancelled_reads(end: &mut End) {
    let large = Trip::between((1 << 20) + 77, GPU);
    let small = Trip {
        through: Place::Cpu,
        ..Trip::between(50, GPU)
    };
    for first_target in [GPU, Place::Cpu] {
        let trips = [large, small];
        let wanted = end.launch(&trips).await;
        for attempt in 0.. {
            let trips = trips.map(|trip| Trip {
                to: if attempt == 0 { first_target } else { GPU },
                ..trip
            });
            let incoming = end.pipe.recv_descriptor().await.unwrap();
            let mut read = pin!(incoming.read_into(end.buffers(&trips).await));
            let mut polls_left = 8_u64.pow(attempt);
            let impatient = poll_fn(|cx| {
                let polled = read.as_mut().poll(cx).map(Some);
                polls_left -= 1;
                if polled.is_pending() && polls_left == 0 {
                    Poll::Ready(None)
                } else {
                    polled
                }
            });
            if let Some(message) = impatient.await {
                assert!(attempt > 0, "no read was cancelled");
                end.check(&message.unwrap(), &trips, &wanted).await;
                break;
            }
        }
    }
}
