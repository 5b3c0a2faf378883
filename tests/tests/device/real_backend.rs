//! What the backend over libibverbs promises beyond the shared cases.
#![allow(unsafe_code, reason = "counts allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

mod hardware {
    use std::future::poll_fn;

    use softverbs_device::*;
    use tokio::runtime::Builder;

    use super::ALLOCATIONS;
    use crate::cases::SEND;
    use crate::rig::{Endpoint, Rig, eventually, within_patience};

    fn own_peer(rig: &Rig, change: impl FnOnce(&mut QpInit)) -> Endpoint<'_> {
        let end = rig.a.endpoint_with(QpType::Rc, change);
        end.connect_with(&end, |_| ());
        end
    }

    #[tokio::test]
    #[ignore = "needs the NIC that SOFTVERBS_TEST_DEVICE names"]
    async fn posting_and_polling_allocate_nothing() {
        let rig = Rig::real();
        let (end, sges) = (own_peer(&rig, |_| ()), &rig.a.buffer(64).all());
        let before = ALLOCATIONS.get();
        end.try_recv(&[RecvRequest { id: 1, sges }; 50]).unwrap();
        end.try_post(&[SendRequest::new(2, SEND, sges); 50])
            .unwrap();
        assert_eq!(ALLOCATIONS.get(), before);

        let mut polled = 0;
        let poll = || {
            let (before, room) = (ALLOCATIONS.get(), &mut [Completion::default(); 50]);
            polled += rig.a.device.poll_cq(end.init.send_cq, room).unwrap();
            assert_eq!(ALLOCATIONS.get(), before);
            (polled == 50).then_some(())
        };
        eventually("50 completions", poll).await;
    }

    #[test]
    #[ignore = "needs the NIC that SOFTVERBS_TEST_DEVICE names"]
    fn a_channel_outlives_the_runtime_that_first_waited_on_it() {
        let rig = Rig::real();
        let (device, channel) = (&rig.a.device, rig.a.device.create_channel().unwrap());
        let (cq, _) = device.create_cq(4, Some(channel)).unwrap();
        let end = own_peer(&rig, |init| init.recv_cq = cq);
        for _ in 0..2 {
            Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(async {
                    device.req_notify_cq(cq, false).unwrap();
                    let device = device.clone();
                    let sleeper =
                        tokio::spawn(poll_fn(move |cx| device.poll_cq_event(channel, cx)));
                    tokio::task::yield_now().await;
                    end.recv(1, &[]);
                    end.post(2, SEND, &[]);
                    assert_eq!(within_patience("an event", sleeper).await.unwrap(), Ok(cq));
                });
        }
    }

    #[test]
    #[ignore = "needs the NIC that SOFTVERBS_TEST_DEVICE names"]
    fn a_handle_of_another_device_is_refused() {
        let (first, second) = (Rig::real(), Rig::real());
        assert_eq!(
            second.a.device.dealloc_pd(first.a.pd).unwrap_err().errno(),
            Errno::EINVAL
        );
    }
}
