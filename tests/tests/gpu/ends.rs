//! The two ends of a test: one that checks, and one that sends back whatever it gets.
//!
//! Both keep their streams busy, so that a channel which does not wait moves stale bytes.

use softverbs_device::Backing;
use softverbs_transport::cuda::{Gpu, Memory, Stream};
use softverbs_transport::{Buffer, Builder, Bytes, Context, Error, Message, Pipe, Tensor};

/// What lies around a buffer, and must still be there afterwards.
const GUARD: u8 = 0x5a;
const GUARD_LEN: usize = 64;

/// Where a tensor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Cpu,
    /// This far into an allocation, and behind this many copies on its stream.
    Gpu {
        offset: u16,
        backlog: u8,
    },
}

pub(crate) const GPU: Place = Place::Gpu {
    offset: 0,
    backlog: 8,
};

impl Place {
    fn label(self) -> Vec<u8> {
        match self {
            Self::Cpu => Vec::new(),
            Self::Gpu { offset, backlog } => [&offset.to_le_bytes()[..], &[backlog]].concat(),
        }
    }

    fn from_label(label: &[u8]) -> Self {
        match *label {
            [low, high, backlog] => Self::Gpu {
                offset: u16::from_le_bytes([low, high]),
                backlog,
            },
            _ => Self::Cpu,
        }
    }
}

/// One tensor's way there and back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trip {
    pub len: usize,
    pub from: Place,
    pub through: Place,
    pub to: Place,
}

impl Trip {
    pub(crate) fn between(len: usize, place: Place) -> Self {
        Self {
            len,
            from: place,
            through: place,
            to: place,
        }
    }
}

/// The channel under test, and how to make a pipe use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Staged,
    Gdr,
    Ipc,
    IpcInOneProcess,
}

impl Way {
    pub(crate) fn channel(self) -> &'static str {
        match self {
            Self::Staged => "cuda-staged",
            Self::Gdr => "cuda-gdr",
            Self::Ipc | Self::IpcInOneProcess => "cuda-ipc",
        }
    }

    /// `cuda-ipc` is not demanded, since it leaves the host's memory to another channel.
    pub(crate) fn settings(self) -> Builder {
        match self {
            Self::Staged | Self::Gdr => Context::builder().channel(self.channel()),
            _ => Context::builder().exclude("cuda-gdr", "it has tests of its own"),
        }
    }
}

/// Bytes that differ for each `seed`, and whose period is no factor of any piece's size.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let byte = |at: u64| {
        ((at + 1)
            .wrapping_mul(seed * 2 + 0x9e37_79b9_7f4a_7c15)
            .rotate_left(at as u32 % 7)
            >> 29) as u8
    };
    let mut bytes = Vec::from_iter((0..1021).map(byte)).repeat(len.div_ceil(1021));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub(crate) fn assert_same(found: &[u8], wanted: &[u8], what: &dyn std::fmt::Debug) {
    if found != wanted {
        let first = found.iter().zip(wanted).position(|(a, b)| a != b);
        panic!(
            "{what:?}: {} bytes for {}, wrong from {first:?}",
            found.len(),
            wanted.len()
        );
    }
}

pub(crate) struct End {
    pub context: Context,
    pub pipe: Pipe,
    pub gpu: Gpu,
    pub stream: Stream,
    /// Copied to and fro to keep the stream busy.
    ballast: [Memory; 2],
    guards: Vec<Memory>,
    pub sent: u64,
}

impl End {
    pub(crate) fn new(context: Context, pipe: Pipe, ordinal: u32) -> Self {
        let gpu = context.gpu(ordinal).unwrap();
        // An emulated copy is late whatever its size.
        let weight = if context.host().backing() == Backing::Real {
            64 << 20
        } else {
            1
        };
        Self {
            stream: gpu.stream().unwrap(),
            ballast: [(); 2].map(|()| gpu.alloc(weight).unwrap()),
            guards: Vec::new(),
            sent: 0,
            context,
            pipe,
            gpu,
        }
    }

    /// Memory between two guards, which will hold `bytes` once its stream has caught up.
    async fn filled_late(&mut self, offset: u16, backlog: u8, bytes: &[u8]) -> Memory {
        let (offset, other) = (usize::from(offset), self.gpu.stream().unwrap());
        let mut before = self.gpu.alloc(offset + bytes.len() + GUARD_LEN).unwrap();
        let stale = vec![GUARD; before.len()];
        other.upload(&mut before, &stale).await.unwrap();
        let mut memory = before.split_off(offset);
        self.guards.extend([before, memory.split_off(bytes.len())]);
        let mut staging = self.gpu.alloc(bytes.len()).unwrap();
        other.upload(&mut staging, bytes).await.unwrap();
        let [to, from] = &mut self.ballast;
        (0..backlog).for_each(|_| self.stream.copy(to, from).unwrap());
        self.stream.copy(&mut memory, &staging).unwrap();
        memory
    }

    pub(crate) async fn tensor(&mut self, place: Place, bytes: &[u8]) -> Tensor {
        let Place::Gpu { offset, backlog } = place else {
            return bytes.to_vec().into();
        };
        let memory = self.filled_late(offset, backlog, bytes).await;
        self.stream.tensor(memory).unwrap()
    }

    pub(crate) async fn buffer(&mut self, place: Place, len: usize) -> Buffer {
        let Place::Gpu { offset, backlog } = place else {
            return Buffer::zeroed(len).unwrap();
        };
        let memory = self.filled_late(offset, backlog, &vec![0xee; len]).await;
        self.stream.buffer(memory).unwrap()
    }

    /// A received tensor's bytes. They are there for any stream, and stay once all work is over.
    pub(crate) async fn contents(&self, tensor: &Tensor, place: Place) -> Vec<u8> {
        assert_eq!(tensor.cuda().is_some(), place != Place::Cpu, "{tensor:?}");
        let Some(memory) = tensor.cuda() else {
            return tensor.bytes().unwrap().to_vec();
        };
        let at_once = self.gpu.stream().unwrap().download(memory).await.unwrap();
        assert_same(
            &self.stream.download(memory).await.unwrap(),
            &at_once,
            &"later",
        );
        at_once
    }

    async fn check_guards(&mut self) {
        for guard in std::mem::take(&mut self.guards) {
            let bytes = self.stream.download(&guard).await.unwrap();
            assert_same(&bytes, &vec![GUARD; guard.len()], &"a guard");
        }
    }

    /// Sends one message, and gives the bytes of its tensors.
    pub(crate) async fn launch(&mut self, trips: &[Trip]) -> Vec<Vec<u8>> {
        let (mut message, mut contents) = (
            Message::new().metadata("out").payload("and back"),
            Vec::new(),
        );
        for trip in trips {
            self.sent += 1;
            let bytes = pattern(self.sent, trip.len);
            let tensor = self.tensor(trip.from, &bytes).await;
            message = message.tensor(tensor.metadata(trip.through.label()));
            contents.push(bytes);
        }
        self.pipe.send(message).await.unwrap();
        contents
    }

    pub(crate) async fn buffers(&mut self, trips: &[Trip]) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        for trip in trips {
            buffers.push(self.buffer(trip.to, trip.len).await);
        }
        buffers
    }

    pub(crate) async fn check(&mut self, message: &Message, trips: &[Trip], wanted: &[Vec<u8>]) {
        assert_eq!(
            (&message.metadata[..], &message.payloads[..]),
            (&b"out"[..], &[Bytes::from("and back")][..])
        );
        assert_eq!(message.tensors.len(), trips.len());
        for ((tensor, trip), wanted) in message.tensors.iter().zip(trips).zip(wanted) {
            assert_eq!(Place::from_label(&tensor.metadata), trip.through);
            assert_same(&self.contents(tensor, trip.to).await, wanted, trip);
        }
        self.check_guards().await;
    }

    /// Receives the echo of [`End::launch`], and checks it.
    pub(crate) async fn land(&mut self, trips: &[Trip], wanted: &[Vec<u8>]) {
        let incoming = self.pipe.recv_descriptor().await.unwrap();
        for (info, trip) in incoming.descriptor().tensors.iter().zip(trips) {
            let is_on_gpu = info.location != softverbs_transport::Location::Cpu;
            assert_eq!(
                (info.len, is_on_gpu),
                (trip.len, trip.through != Place::Cpu)
            );
        }
        let message = incoming.read_into(self.buffers(trips).await).await.unwrap();
        self.check(&message, trips, wanted).await;
    }

    pub(crate) async fn round_trip(&mut self, trips: &[Trip]) {
        let wanted = self.launch(trips).await;
        self.land(trips, &wanted).await;
    }

    /// The bytes that a channel has brought to this end.
    pub(crate) fn carried_by(&self, channel: &str) -> u64 {
        self.pipe
            .counters()
            .bytes_by_channel
            .get(channel)
            .copied()
            .unwrap_or(0)
    }

    /// Takes each tensor where its label says, and sends it back from there until the pipe closes.
    pub(crate) async fn echo(mut self) -> Self {
        loop {
            let incoming = match self.pipe.recv_descriptor().await {
                Err(Error::Closed) => return self,
                incoming => incoming.unwrap(),
            };
            let mut buffers = Vec::new();
            for info in &incoming.descriptor().tensors {
                buffers.push(
                    self.buffer(Place::from_label(&info.metadata), info.len)
                        .await,
                );
            }
            let mut message = incoming.read_into(buffers).await.unwrap();
            for tensor in &mut message.tensors {
                let place = Place::from_label(&tensor.metadata);
                let bytes = self.contents(tensor, place).await;
                *tensor = self.tensor(place, &bytes).await.metadata(place.label());
            }
            match self.pipe.send(message).await {
                Err(Error::Closed) => return self,
                sent => sent.unwrap(),
            }
            self.check_guards().await;
        }
    }
}

/// Connects a context that will check to one that will echo from its last GPU.
pub(crate) async fn connect(ours: Context, theirs: Context, address: &str) -> (End, End) {
    let listener = theirs.listen(address).await.unwrap();
    let (dialled, accepted) = tokio::join!(ours.connect(listener.address()), listener.accept());
    let last = theirs.host().gpus().unwrap().len() as u32 - 1;
    (
        End::new(ours, dialled.unwrap(), 0),
        End::new(theirs, accepted.unwrap(), last),
    )
}
