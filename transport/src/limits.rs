//! How much time and memory a peer can cost.

use std::time::Duration;

use crate::{Error, Result};

/// The most bytes that travel with a descriptor, whatever the settings.
pub(crate) const MAX_INLINE: usize = 1 << 20;

/// How much time and memory a peer can cost. Start from [`Limits::default`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// How long a peer may be silent. An idle peer is not: it sends heartbeats. Default: 30 s.
    pub deadline: Duration,
    /// How long connecting may take, probes included. Default: 20 s.
    pub handshake_timeout: Duration,
    /// For how long a demanded path that failed is tried again. Default: 3 s.
    pub recovery_timeout: Duration,
    /// How many connections a listener holds that have not been accepted. Default: 256.
    pub backlog: usize,
    /// The most bytes of payloads and tensors in a message that this end takes. Default: 16 GiB.
    pub max_message_size: u64,
    /// The most metadata in a message that this end takes, counting that of its tensors and 16
    /// bytes for each payload and tensor. Default: 4 MiB.
    pub max_descriptor_size: usize,
    /// How many bytes of unread messages a pipe holds, or one message if that is more.
    /// Default: 1 MiB.
    pub receive_window: usize,
    /// How many bytes of undelivered messages a pipe holds before [`send`](crate::Pipe::send)
    /// waits, or one message if that is more. Default: 16 MiB.
    pub send_buffer: usize,
    /// How many bytes of a message's payloads and tensors are sent with its descriptor, which
    /// saves a round trip and costs a copy. Default: 64 KiB; at most 1 MiB.
    pub inline_size: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(30),
            handshake_timeout: Duration::from_secs(20),
            recovery_timeout: Duration::from_secs(3),
            backlog: 256,
            max_message_size: 16 << 30,
            max_descriptor_size: 4 << 20,
            receive_window: 1 << 20,
            send_buffer: 16 << 20,
            inline_size: 64 << 10,
        }
    }
}

impl Limits {
    pub(crate) const SHORTEST_WAIT: Duration = Duration::from_millis(10);
    pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

    pub(crate) fn check(&self) -> Result<()> {
        let waits = Self::SHORTEST_WAIT..=Self::LONGEST_WAIT;
        let wait = "must be between 10 ms and a year";
        let rules = [
            ("deadline", waits.contains(&self.deadline), wait),
            (
                "handshake_timeout",
                waits.contains(&self.handshake_timeout),
                wait,
            ),
            (
                "recovery_timeout",
                self.recovery_timeout <= Self::LONGEST_WAIT,
                "must be at most a year",
            ),
            (
                "backlog",
                (1..=1 << 20).contains(&self.backlog),
                "must be between 1 and 1048576",
            ),
            (
                "max_descriptor_size",
                self.max_descriptor_size <= 1 << 30,
                "must be at most 1 GiB",
            ),
            (
                "inline_size",
                self.inline_size <= MAX_INLINE,
                "must be at most 1 MiB",
            ),
        ];
        match rules.into_iter().find(|(_, holds, _)| !holds) {
            Some((name, _, rule)) => Err(Error::config(&format!("Limits::{name}"), rule)),
            None => Ok(()),
        }
    }
}
