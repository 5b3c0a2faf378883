//! The functions of libc through which a program sees its machine. Each passes straight on to
//! libc unless it concerns something that the scenario describes.
//!
//! Many are cancellation points. Their frames own nothing, so that cancellation can unwind them;
//! the real work is in functions that are never inlined.

#[macro_use]
mod next;

mod loader;
mod memlock;
mod paths;
mod sockets;
mod sysfs;

use softverbs_device::fiction::{Fiction, VARIABLE};

use crate::fork::PerProcess;

/// The scenario's hosts, which can be known without joining the fabric.
fn fiction() -> Option<&'static Fiction> {
    static FICTION: PerProcess<Option<Fiction>> = PerProcess::new();
    let read = || serde_json::from_str(&std::env::var(VARIABLE).ok()?).ok();
    FICTION.get_or_init(read).as_ref()
}
