//! A NIC and its memory on another machine. A copy of this test binary runs there, behind a
//! command such as `ssh`, and makes each call for us.
#![allow(
    unsafe_code,
    reason = "passes on the calls that lend memory to a device"
)]

mod server;
mod wire;

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::Duration;

use softverbs_device::*;

use self::wire::{Bytes, OwnedSend, Wire, get};
use super::buffer::Memory;

/// The variable that holds the command which runs its arguments on the other machine.
pub(crate) const PEER: &str = "SOFTVERBS_TEST_PEER";
const SERVED_DEVICE: &str = "SOFTVERBS_TEST_SERVED_DEVICE";
/// Ends whatever the login and the test harness print first.
const GREETING: &str = "the device is open";

#[derive(Debug)]
pub(super) struct Peer {
    name: String,
    pipes: Mutex<(BufWriter<ChildStdin>, BufReader<ChildStdout>)>,
    /// Declared last, so that its input is closed before it is waited for.
    _process: Reaped,
}

#[derive(Debug)]
struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

impl Peer {
    pub(super) fn start(launcher: &str, name: &str) -> Self {
        let mut child = Command::new("sh")
            .args(["-c", &format!("exec {launcher} \"$@\""), "sh"])
            .args(["env", &format!("{SERVED_DEVICE}={name}")])
            .arg(std::env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", "lend_hardware"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let to = BufWriter::new(child.stdin.take().unwrap());
        let mut from = BufReader::new(child.stdout.take().unwrap());
        let greeted = (&mut from)
            .lines()
            .any(|line| line.unwrap().ends_with(GREETING));
        let peer = Self {
            name: name.to_owned(),
            pipes: Mutex::new((to, from)),
            _process: Reaped(child),
        };
        assert!(
            greeted,
            "{PEER}={launcher} did not start this test binary and open {name}"
        );
        peer
    }
}

macro_rules! call {
    ($peer:expr, $name:ident $(, $argument:expr)*) => {{
        let (to, from) = &mut *$peer.pipes.lock().unwrap();
        stringify!($name).to_owned().put(to);
        $($argument.put(to);)*
        to.flush().unwrap();
        get(from)
    }};
}

impl Memory for Peer {
    fn allocate(&self, length: usize) -> Span {
        call!(self, allocate, length)
    }

    fn store(&self, addr: u64, bytes: &[u8]) {
        call!(self, store, addr, Bytes(bytes.into()))
    }

    fn load(&self, span: Span) -> Vec<u8> {
        let bytes: Bytes = call!(self, load, span);
        bytes.0
    }
}

/// The other end cannot wake us, so we ask again shortly.
fn or_later<T>(answer: Option<T>, cx: &Context<'_>) -> Poll<T> {
    let waker = cx.waker().clone();
    tokio::spawn(async {
        tokio::time::sleep(Duration::from_millis(1)).await;
        waker.wake();
    });
    answer.map_or(Poll::Pending, Poll::Ready)
}

fn receives(requests: &[RecvRequest<'_>]) -> Vec<(u64, Vec<Sge>)> {
    requests
        .iter()
        .map(|request| (request.id, request.sges.into()))
        .collect()
}

/// Writes both halves of the calls whose arguments are all values, beside the `$rest` of the
/// client's.
macro_rules! device {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+ { $($rest:item)+ }) => {
        // SAFETY: every call goes to a device in the other process.
        unsafe impl Device for Peer {
            $(fn $name(&self, $($argument: $type),*) -> $result {
                call!(self, $name $(, $argument)*)
            })+
            $($rest)+
        }

        fn serve_plain_call(device: &dyn Device, call: &str, from: &mut dyn Read, to: &mut dyn Write) {
            match call {
                $(stringify!($name) => device.$name($(get::<$type>(from)),*).put(to),)+
                _ => panic!("there is no call {call}; is this the same build?"),
            }
        }
    };
}

device! {
    query_device() -> Result<DeviceAttr>;
    query_port(port: u8) -> Result<PortAttr>;
    query_gids(port: u8) -> Result<Vec<GidEntry>>;
    query_pkeys(port: u8) -> Result<Vec<u16>>;
    alloc_pd() -> Result<Pd>;
    dealloc_pd(pd: Pd) -> Result<()>;
    dereg_mr(mr: Mr) -> Result<()>;
    alloc_mw(pd: Pd, kind: WindowType) -> Result<Window>;
    dealloc_mw(mw: Mw) -> Result<()>;
    alloc_dm(length: usize) -> Result<Dm>;
    reg_dm_mr(pd: Pd, dm: Dm, offset: u64, length: u64, access: Access) -> Result<Region>;
    free_dm(dm: Dm) -> Result<()>;
    create_channel() -> Result<Channel>;
    destroy_channel(channel: Channel) -> Result<()>;
    create_cq(entries: u32, channel: Option<Channel>) -> Result<(Cq, u32)>;
    resize_cq(cq: Cq, entries: u32) -> Result<u32>;
    req_notify_cq(cq: Cq, solicited_only: bool) -> Result<()>;
    destroy_cq(cq: Cq) -> Result<()>;
    query_qp(qp: Qp) -> Result<QpAttr>;
    explain(qp: Qp) -> Option<String>;
    destroy_qp(qp: Qp) -> Result<()>;
    create_srq(pd: Pd, attr: SrqAttr) -> Result<(Srq, SrqAttr)>;
    modify_srq(srq: Srq, max_wr: Option<u32>, limit: Option<u32>) -> Result<()>;
    query_srq(srq: Srq) -> Result<SrqAttr>;
    destroy_srq(srq: Srq) -> Result<()>;
    destroy_ah(ah: Ah) -> Result<()>;
    attach_mcast(qp: Qp, group: Gid, lid: u16) -> Result<()>;
    detach_mcast(qp: Qp, group: Gid, lid: u16) -> Result<()>;
    {
        fn name(&self) -> &str {
            &self.name
        }

        fn poll_async_event(&self, cx: &mut Context<'_>) -> Poll<Result<AsyncEvent>> {
            or_later(call!(self, poll_async_event), cx)
        }

        fn poll_cq_event(&self, channel: Channel, cx: &mut Context<'_>) -> Poll<Result<Cq>> {
            or_later(call!(self, poll_cq_event, channel), cx)
        }

        unsafe fn reg_mr(&self, pd: Pd, span: Span, access: Access) -> Result<Region> {
            call!(self, reg_mr, pd, span, access)
        }

        unsafe fn rereg_mr(&self, mr: Mr, change: RegionChange) -> Result<Region> {
            call!(self, rereg_mr, mr, change)
        }

        unsafe fn bind_mw(
            &self,
            qp: Qp,
            mw: Mw,
            id: u64,
            flags: SendFlags,
            bind: WindowBind,
        ) -> Result<u32> {
            call!(self, bind_mw, qp, mw, id, flags, bind)
        }

        fn write_dm(&self, dm: Dm, offset: u64, data: &[u8]) -> Result<()> {
            call!(self, write_dm, dm, offset, Bytes(data.into()))
        }

        fn read_dm(&self, dm: Dm, offset: u64, data: &mut [u8]) -> Result<()> {
            let read: Result<Bytes> = call!(self, read_dm, data.len(), dm, offset);
            read.map(|bytes| data.copy_from_slice(&bytes.0))
        }

        fn poll_cq(&self, cq: Cq, completions: &mut [Completion]) -> Result<usize> {
            let polled: Result<Vec<_>> = call!(self, poll_cq, completions.len(), cq);
            let polled = polled?;
            completions[..polled.len()].copy_from_slice(&polled);
            Ok(polled.len())
        }

        fn create_qp(&self, pd: Pd, init: &QpInit) -> Result<QueuePair> {
            call!(self, create_qp, pd, init)
        }

        fn modify_qp(&self, qp: Qp, attr: &QpAttr, mask: QpMask) -> Result<()> {
            call!(self, modify_qp, qp, attr, mask)
        }

        fn create_ah(&self, pd: Pd, address: &Address) -> Result<Ah> {
            call!(self, create_ah, pd, address)
        }

        unsafe fn post_send(&self, qp: Qp, list: &[SendRequest<'_>]) -> Result<(), PostError> {
            let own = |&SendRequest { id, operation, sges, flags, destination, .. }| {
                OwnedSend { id, operation, sges: Vec::from(sges), flags, destination }
            };
            call!(self, post_send, qp, Vec::from_iter(list.iter().map(own)))
        }

        unsafe fn post_recv(&self, qp: Qp, list: &[RecvRequest<'_>]) -> Result<(), PostError> {
            call!(self, post_recv, qp, receives(list))
        }

        unsafe fn post_srq_recv(&self, to: Srq, list: &[RecvRequest<'_>]) -> Result<(), PostError> {
            call!(self, post_srq_recv, to, receives(list))
        }
    }
}
