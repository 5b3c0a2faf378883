//! How two ends learn of each other and agree on a path.

mod agree;
mod hello;
mod negotiation;
mod terms;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use agree::{Proposal, Rank, Route, propose};
pub(crate) use hello::{answer, greet, late};
pub use negotiation::Negotiation;
pub(crate) use negotiation::{Conversation, Level};
pub(crate) use terms::{Menu, Offer, Terms};

use crate::{Error, Result};

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    let json = serde_json::to_vec(value);
    json.expect("the handshake's types have only string keys")
        .into()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let problem = |error| crate::text::printable(&format!("a malformed handshake: {error}"));
    serde_json::from_slice(bytes).map_err(|error| Error::Protocol(problem(error)))
}
