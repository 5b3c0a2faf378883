//! The process on the other machine, which makes the calls that it reads on its standard input.

use std::io::{self, BufRead, BufWriter, Read, Write};
use std::task::{Context, Poll, Waker};

use softverbs_device::*;

use super::wire::{Bytes, OwnedSend, Wire, get};
use super::{GREETING, SERVED_DEVICE, serve_plain_call};
use crate::rig::buffer::{Local, Memory};

fn ready<T>(poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Option<T> {
    match poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

fn receives(list: &[(u64, Vec<Sge>)]) -> Vec<RecvRequest<'_>> {
    list.iter()
        .map(|(id, sges)| RecvRequest { id: *id, sges })
        .collect()
}

fn send(owned: &OwnedSend) -> SendRequest<'_> {
    let mut request = SendRequest::new(owned.id, owned.operation, &owned.sges).flags(owned.flags);
    request.destination = owned.destination;
    request
}

/// # Safety
///
/// The client must keep the promises of the calls that it asks for.
unsafe fn serve(
    device: &dyn Device,
    memory: &Local,
    call: &str,
    from: &mut dyn Read,
    to: &mut dyn Write,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match call {
            "allocate" => memory.allocate(get(from)).put(to),
            "store" => {
                memory.store(get(from), &Bytes::get(from).0);
                ().put(to);
            }
            "load" => Bytes(memory.load(get(from))).put(to),
            "poll_async_event" => ready(|cx| device.poll_async_event(cx)).put(to),
            "poll_cq_event" => ready(|cx| device.poll_cq_event(get(from), cx)).put(to),
            "reg_mr" => device.reg_mr(get(from), get(from), get(from)).put(to),
            "rereg_mr" => device.rereg_mr(get(from), get(from)).put(to),
            "bind_mw" => device
                .bind_mw(get(from), get(from), get(from), get(from), get(from))
                .put(to),
            "write_dm" => device
                .write_dm(get(from), get(from), &Bytes::get(from).0)
                .put(to),
            "read_dm" => {
                let mut data = vec![0; get(from)];
                device
                    .read_dm(get(from), get(from), &mut data)
                    .map(|()| Bytes(data))
                    .put(to);
            }
            "poll_cq" => {
                let mut room = vec![Completion::default(); get(from)];
                device
                    .poll_cq(get(from), &mut room)
                    .map(|count| room[..count].to_vec())
                    .put(to);
            }
            "create_qp" => device.create_qp(get(from), &get(from)).put(to),
            "modify_qp" => device.modify_qp(get(from), &get(from), get(from)).put(to),
            "create_ah" => device.create_ah(get(from), &get(from)).put(to),
            "post_send" => {
                let (qp, list): (Qp, Vec<OwnedSend>) = (get(from), get(from));
                device
                    .post_send(qp, &Vec::from_iter(list.iter().map(send)))
                    .put(to);
            }
            "post_recv" => device
                .post_recv(get(from), &receives(&Vec::get(from)))
                .put(to),
            "post_srq_recv" => device
                .post_srq_recv(get(from), &receives(&Vec::get(from)))
                .put(to),
            _ => serve_plain_call(device, call, from, to),
        }
    }
}

#[tokio::test]
#[ignore = "the other machine's half of a test; the suite starts it"]
async fn lend_hardware() {
    let name = std::env::var(SERVED_DEVICE).expect("only the suite starts this");
    let memory = Local::default();
    let device = SystemHost::detect()
        .open(&name)
        .unwrap_or_else(|error| panic!("{error}"));
    let (mut from, mut to) = (io::stdin().lock(), BufWriter::new(io::stdout().lock()));
    writeln!(to, "{GREETING}").unwrap();
    while to.flush().is_ok() && !from.fill_buf().unwrap().is_empty() {
        let call = String::get(&mut from);
        // SAFETY: the client is this same suite, which started us.
        unsafe { serve(&*device, &memory, &call, &mut from, &mut to) };
    }
}
