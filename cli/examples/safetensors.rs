//! Sends a safetensors model, tensor by tensor, to a second process over emulated RDMA that loses
//! packets, and compares the SHA-256 of what arrives with that of the file.
//!
//! ```text
//! cargo run --release --example safetensors -- model.safetensors
//! ```
//!
//! `send` and `receive` know nothing of the emulator. With a context on `SystemHost::detect()`,
//! they use the machine's own NICs.

use std::error::Error;
use std::process::{Command, ExitCode};
use std::{env, fs, process};

use safetensors::SafeTensors;
use sha2::{Digest, Sha256};
use softverbs_emulator::{EmulatedHost, Fabric, FabricOptions, Scenario};
use softverbs_transport::{Bytes, Context, Message, Pipe, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The argument that makes this program the second process.
const RECEIVER: &str = "--receive-from";

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match &Vec::from_iter(env::args_os().skip(1))[..] {
        [path] => sender(path.as_ref()).await,
        [flag, address] if flag == RECEIVER => receiver(&address.to_string_lossy()).await,
        _ => Err("usage: safetensors MODEL.safetensors".into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("safetensors: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn sender(path: &std::path::Path) -> Result<()> {
    let name = path.display();
    let file = Bytes::from(fs::read(path).map_err(|error| format!("{name}: {error}"))?);
    let (header, tensors) = split(&file).map_err(|error| format!("{name}: {error}"))?;
    let sent = hex(Sha256::new_with_prefix(&file));

    // This process is on host a, and its children are on b.
    let mut options = FabricOptions::default();
    options.scenario = Some(Scenario::builtin("lossy")?);
    options.host = Some("b".into());
    options.name = Some(format!("safetensors-{}", process::id()));
    let fabric = Fabric::open(options)?;
    let context = Context::builder()
        .transport("ibv")
        .build(fabric.host("a")?)?;
    let listener = context.listen("a:0").await?;

    // The receiver connects, so it ends with an error if this process is gone.
    let mut receiver = Command::new(env::current_exe()?);
    receiver.args([RECEIVER, &listener.address().to_string()]);
    receiver.envs(fabric.environment());
    let mut receiver = receiver.spawn()?;
    let accepted = tokio::time::timeout(context.limits().deadline, listener.accept_or_fail());
    let pipe = accepted
        .await
        .map_err(|_| "the receiver did not connect")??;

    let count = tensors.len();
    let received = send(&pipe, header, tensors).await?;
    pipe.close().await?;
    receiver.wait()?;

    let retransmits = fabric.report().retransmits;
    println!(
        "{count} tensors, {} bytes, over {}",
        file.len(),
        pipe.path()
    );
    println!("{retransmits} packets were sent again");
    println!("sent     {sent}\nreceived {received}");
    if received != sent {
        return Err("the hashes differ".into());
    }
    println!("the hashes match");
    Ok(())
}

/// The file's header, and its tensors in the order in which they follow it. Nothing is copied.
fn split(file: &Bytes) -> Result<(Bytes, Vec<Tensor>)> {
    let (length, metadata) = SafeTensors::read_metadata(file)?;
    let data = file.slice(size_of::<u64>() + length..);
    let mut infos = Vec::from_iter(metadata.tensors());
    infos.sort_by_key(|(_, info)| info.data_offsets);
    let tensors = infos.into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        Tensor::from(data.slice(start..end)).metadata(name)
    });
    Ok((file.slice(..file.len() - data.len()), tensors.collect()))
}

/// Sends the model, and gives the hash that the receiver finds.
async fn send(pipe: &Pipe, header: Bytes, tensors: Vec<Tensor>) -> Result<String> {
    pipe.send(Message::new().payload(header)).await?;
    for tensor in tensors {
        pipe.send(Message::new().tensor(tensor)).await?;
    }
    pipe.send(Message::new().metadata("end")).await?;
    Ok(String::from_utf8(pipe.recv().await?.metadata.into())?)
}

async fn receiver(address: &str) -> Result<()> {
    let host = EmulatedHost::from_environment()?.ok_or("this process is on no fabric")?;
    let pipe = Context::new(host)?.connect(address).await?;
    receive(&pipe).await
}

async fn receive(pipe: &Pipe) -> Result<()> {
    let mut hash = Sha256::new();
    loop {
        // Names and sizes come first, so that each tensor can go straight to where it belongs.
        let incoming = pipe.recv_descriptor().await?;
        let wanted = incoming.descriptor().tensors.iter();
        let buffers: Vec<_> = wanted.map(|tensor| vec![0; tensor.len]).collect();
        let message = incoming.read_into(buffers).await?;
        if message.metadata == "end" {
            break;
        }
        let tensors = message.tensors.iter().filter_map(Tensor::bytes);
        (message.payloads.iter().chain(tensors)).for_each(|bytes| hash.update(bytes));
    }
    pipe.send(Message::new().metadata(hex(hash))).await?;
    Ok(pipe.close().await?)
}

fn hex(hash: Sha256) -> String {
    let digest = hash.finalize();
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
