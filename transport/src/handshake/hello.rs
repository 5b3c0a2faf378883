//! The first bytes on a connection: magic, version, length, and who is speaking.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use softverbs_device::{Connection, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Menu, Terms, decode, encode};
use crate::{Context, Error, Result};

const MAGIC: [u8; 8] = *b"sftverbs";
const VERSION: u32 = 1;
const MAX_HELLO: u32 = 16 << 10;

/// What an end says of itself.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub hostname: String,
    pub machine: String,
    pub process: u32,
    pub pid_namespace: Option<u64>,
    pub deadline_ms: u64,
    pub receive_window: u64,
    pub max_message_size: u64,
    pub max_descriptor_size: u64,
    pub transports: Menu,
    pub channels: Menu,
    #[serde(default)]
    pub gpu_channels: Menu,
}

impl Hello {
    fn of(context: &Context) -> Self {
        let identity = context.host().identity();
        let (settings, limits) = (context.settings(), context.limits());
        Self {
            hostname: identity.hostname,
            machine: identity.machine,
            process: identity.process,
            pid_namespace: context.host().pid_namespace(),
            deadline_ms: limits.deadline.as_millis() as u64,
            receive_window: limits.receive_window as u64,
            max_message_size: limits.max_message_size,
            max_descriptor_size: limits.max_descriptor_size as u64,
            transports: settings.menu(&settings.transports, &settings.demanded_transport),
            channels: settings.menu(&settings.channels, &settings.demanded_channel),
            gpu_channels: settings.menu(&crate::cuda::built_in(), &settings.demanded_gpu_channel),
        }
    }
}

type Greeted = (Arc<Terms>, Box<dyn Stream>);

/// The dialling end speaks first, and leads every later negotiation.
pub(crate) async fn greet(context: &Context, mut connection: Connection) -> Result<Greeted> {
    let ours = Hello::of(context);
    write(&mut connection, &ours).await?;
    let version = read_version(&mut connection).await?;
    let theirs = read_hello(&mut connection, version).await?;
    let terms = Terms::new(context, &connection, true, ours, theirs);
    Ok((Arc::new(terms), connection.stream))
}

/// The listening end answers anything that has the magic, so that both can name the versions.
pub(crate) async fn answer(context: &Context, mut connection: Connection) -> Result<Greeted> {
    let version = read_version(&mut connection).await?;
    let ours = Hello::of(context);
    write(&mut connection, &ours).await?;
    let theirs = read_hello(&mut connection, version).await?;
    let terms = Terms::new(context, &connection, false, ours, theirs);
    Ok((Arc::new(terms), connection.stream))
}

pub(crate) fn late(peer: impl ToString, limit: Duration) -> Error {
    Error::Deadline {
        peer: peer.to_string(),
        expected: "finish the handshake",
        limit,
        setting: "handshake_timeout",
    }
}

async fn write(connection: &mut Connection, hello: &Hello) -> Result<()> {
    let body = encode(hello);
    let length = (body.len() as u32).to_le_bytes();
    let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &length, &body].concat();
    let written = connection.stream.write_all(&bytes).await;
    written.map_err(|error| interrupted(connection, error))
}

async fn read<const N: usize>(connection: &mut Connection) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let read = connection.stream.read_exact(&mut bytes).await;
    read.map_err(|error| interrupted(connection, error))?;
    Ok(bytes)
}

async fn read_version(connection: &mut Connection) -> Result<u32> {
    if read(connection).await? != MAGIC {
        return Err(Error::protocol("it is not a softverbs pipe"));
    }
    Ok(u32::from_le_bytes(read(connection).await?))
}

async fn read_hello(connection: &mut Connection, version: u32) -> Result<Hello> {
    if version != VERSION {
        return Err(Error::Protocol(format!(
            "it speaks version {version} and this end {VERSION}; run the same release on both"
        )));
    }
    let length = u32::from_le_bytes(read(connection).await?);
    if length > MAX_HELLO {
        return Err(Error::Protocol(format!(
            "a greeting of {length} bytes, where the limit is {MAX_HELLO}"
        )));
    }
    let mut body = vec![0; length as usize];
    let read = connection.stream.read_exact(&mut body).await;
    read.map_err(|error| interrupted(connection, error))?;
    decode(&body)
}

fn interrupted(connection: &Connection, error: io::Error) -> Error {
    Error::io(format!("greet {}", connection.peer.ip()), error)
}
