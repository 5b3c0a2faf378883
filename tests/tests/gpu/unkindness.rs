//! The emulated GPU punishes the mistakes that a real one may.
#![allow(unsafe_code, reason = "makes raw calls, some of them wrong on purpose")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the emulator checks every address and handle"
)]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use softverbs_device::gpu::{Code, Gpu, Stream};
use softverbs_device::{
    Access, Address, Completion, Cq, Device, Errno, Host, Mtu, Operation, Pd, Qp, QpAttr, QpCaps,
    QpInit, QpType, Region, Remote, SendFlags, SendRequest, Sge, Span, Status,
};
use softverbs_emulator::{FindingKind, Scenario, Simulation};

use crate::choice::edited;
use crate::simulated::scenario;

const WRITABLE: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_READ);

/// One process on host `a`, with a GPU and a queue pair that is connected to itself.
struct Rig {
    simulation: Simulation,
    gpu: Arc<dyn Gpu>,
    stream: Stream,
    nic: Arc<dyn Device>,
    verbs: (Pd, Cq, Qp),
}

fn span(addr: u64, length: u64) -> Span {
    Span {
        addr,
        length,
        iova: addr,
    }
}

fn address_of(bytes: &mut [u8]) -> u64 {
    bytes.as_mut_ptr().expose_provenance() as u64
}

impl Rig {
    fn new(scenario: Scenario, seed: u64) -> Self {
        let simulation = Simulation::new(scenario, seed);
        let host = simulation.host("a");
        let (gpu, nic) = (host.open_gpu(0).unwrap(), host.open("softverbs0").unwrap());
        let (pd, (cq, _)) = (nic.alloc_pd().unwrap(), nic.create_cq(8, None).unwrap());
        let caps = QpCaps {
            max_send_wr: 4,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let pair = nic
            .create_qp(pd, &QpInit::new(QpType::Rc, cq, cq, caps))
            .unwrap();
        let own = Address::by_gid(1, 3, nic.query_gids(1).unwrap()[3].gid);
        let mut attr = QpAttr::towards(own, pair.number, Mtu::B4096);
        attr.access = Access::REMOTE_WRITE | Access::REMOTE_READ;
        attr.bring_up(&*nic, pair.qp, QpType::Rc).unwrap();
        Self {
            simulation,
            stream: gpu.create_stream().unwrap(),
            gpu,
            nic,
            verbs: (pd, cq, pair.qp),
        }
    }

    fn settle(&self) {
        self.simulation.advance(Duration::from_millis(50));
    }

    fn read(&self, address: u64) -> [u8; 4] {
        let mut bytes = [0; 4];
        unsafe {
            self.gpu
                .copy(address_of(&mut bytes), address, 4, self.stream)
        }
        .unwrap();
        self.settle();
        bytes
    }

    fn register(&self, address: u64, length: u64) -> Result<Region, Errno> {
        let region = unsafe {
            self.nic
                .reg_mr(self.verbs.0, span(address, length), WRITABLE)
        };
        region.map_err(|error| error.errno())
    }

    /// Has the NIC move four bytes, between `addr` and the host's `bytes`.
    fn post(&self, operation: Operation, bytes: &mut [u8; 4]) -> Status {
        let local = self.register(address_of(bytes), 4).unwrap();
        let sges = [Sge {
            addr: address_of(bytes),
            length: 4,
            lkey: local.lkey,
        }];
        let request = SendRequest::new(1, operation, &sges).flags(SendFlags::SIGNALED);
        unsafe { self.nic.post_send(self.verbs.2, &[request]) }.unwrap();
        self.settle();
        let mut completion = [Completion::default()];
        assert_eq!(self.nic.poll_cq(self.verbs.1, &mut completion), Ok(1));
        self.nic.dereg_mr(local.mr).unwrap();
        completion[0].status
    }

    fn write(&self, addr: u64, region: Region, mut bytes: [u8; 4]) -> Status {
        self.post(
            Operation::Write {
                remote: Remote {
                    addr,
                    rkey: region.rkey,
                },
                imm: None,
            },
            &mut bytes,
        )
    }

    fn has_found(&self, kind: FindingKind) -> bool {
        self.simulation
            .report()
            .findings
            .iter()
            .any(|finding| finding.kind == kind)
    }
}

#[test]
fn the_cpu_cannot_read_a_device_pointer() {
    use std::io::Write;
    let rig = Rig::new(scenario("gpu", &[]), 1);
    let start = std::ptr::with_exposed_provenance(rig.gpu.alloc(8).unwrap() as usize);
    // The kernel reads it on our behalf, and says what a load would have raised.
    let (_reader, mut writer) = std::io::pipe().unwrap();
    let refused = writer.write(unsafe { std::slice::from_raw_parts(start, 8) });
    assert_eq!(Errno::from(&refused.unwrap_err()), Errno::EFAULT);
}

#[test]
fn a_missing_wait_gives_stale_bytes_for_some_seeds_and_a_wait_never_does() {
    let is_fresh = |seed, waits: bool| {
        let rig = Rig::new(scenario("gpu", &[]), seed);
        let (gpu, mut bytes) = (&rig.gpu, *b"news");
        let (address, writer) = (gpu.alloc(4).unwrap(), gpu.create_stream().unwrap());
        let event = gpu.create_event().unwrap();
        unsafe {
            gpu.copy(address, address_of(&mut bytes), 4, writer)
                .unwrap();
            gpu.record_event(event, writer).unwrap();
            assert_eq!(gpu.query_event(event), Ok(false));
            if waits {
                gpu.wait_event(rig.stream, event).unwrap();
            }
        }
        rig.read(address) == *b"news"
    };
    let outcomes = |waits| Vec::from_iter((0..16).map(|seed| is_fresh(seed, waits)));
    assert!(outcomes(false).contains(&true) && outcomes(false).contains(&false));
    assert_eq!(outcomes(false), outcomes(false));
    assert_eq!(outcomes(true), [true; 16]);
}

#[test]
fn a_write_is_invisible_until_a_flush_or_a_read_where_the_scenario_says_so() {
    let rig = Rig::new(scenario("gpu", &[]), 1);
    let addr = rig.gpu.alloc(4).unwrap();
    let (region, stale) = (rig.register(addr, 4).unwrap(), rig.read(addr));
    assert_eq!(
        (rig.write(addr, region, *b"one!"), rig.read(addr)),
        (Status::Success, stale)
    );
    rig.gpu.flush_rdma_writes().unwrap();
    assert_eq!(
        (rig.write(addr, region, *b"two!"), rig.read(addr)),
        (Status::Success, *b"one!")
    );
    let (remote, mut seen) = (
        Remote {
            addr,
            rkey: region.rkey,
        },
        [0; 4],
    );
    assert_eq!(
        rig.post(Operation::Read { remote }, &mut seen),
        Status::Success
    );
    assert_eq!([seen, rig.read(addr)], [*b"two!"; 2]);

    let rig = Rig::new(scenario("gpu-one-host", &[]), 1);
    let addr = rig.gpu.alloc(4).unwrap();
    rig.write(addr, rig.register(addr, 4).unwrap(), *b"one!");
    assert_eq!(rig.read(addr), *b"one!");
}

#[test]
fn a_registration_does_not_follow_its_address_to_the_next_allocation() {
    let rig = Rig::new(scenario("gpu-one-host", &[]), 1);
    let addr = rig.gpu.alloc(4).unwrap();
    let region = rig.register(addr, 4).unwrap();
    unsafe { rig.gpu.free(addr) }.unwrap();
    assert_eq!(rig.gpu.alloc(4), Ok(addr));
    assert_ne!(rig.write(addr, region, *b"late"), Status::Success);
    assert!(rig.read(addr) != *b"late" && rig.has_found(FindingKind::RegionUnmapped));
}

#[test]
fn memory_and_the_bar_are_finite() {
    let rig = Rig::new(
        edited(
            "gpu",
            "needs_flush = true",
            "memory = '1MiB'\nbar = '128KiB'",
        ),
        1,
    );
    let addr = rig.gpu.alloc(1 << 20).unwrap();
    assert_eq!(rig.gpu.alloc(1).unwrap_err().code(), Code::OUT_OF_MEMORY);
    let region = rig.register(addr + 65535, 2).unwrap();
    assert_eq!(rig.register(addr, 1), Err(Errno::ENOMEM));
    rig.nic.dereg_mr(region.mr).unwrap();
    assert!(rig.register(addr, 1).is_ok());
}

#[test]
fn a_dma_buf_is_of_whole_pages_and_works_without_peer_memory() {
    let rig = Rig::new(edited("gpu-no-peermem", "dma_buf = false", ""), 1);
    let (addr, page) = (
        rig.gpu.alloc(100).unwrap(),
        softverbs_device::gpu::page_size(),
    );
    assert_eq!(rig.register(addr, 4), Err(Errno::EFAULT));
    for (start, len) in [(addr + 1, page), (addr, 100), (addr, 2 * page)] {
        assert_eq!(
            rig.gpu.export_dma_buf(start, len).unwrap_err().code(),
            Code::INVALID_VALUE
        );
    }
    let register = |fd, offset, iova| {
        let span = Span {
            iova,
            ..span(offset, 4)
        };
        unsafe { rig.nic.reg_dmabuf_mr(rig.verbs.0, fd, span, WRITABLE) }
            .map_err(|error| error.errno())
    };
    let fd = rig.gpu.export_dma_buf(addr, page).unwrap();
    assert_eq!(register(-1, 0, 0), Err(Errno::EBADF));
    assert_eq!(register(fd.as_raw_fd(), 8, 9), Err(Errno::EINVAL));
    assert_eq!(register(fd.as_raw_fd(), page as u64, 0), Err(Errno::EINVAL));
    rig.write(8, register(fd.as_raw_fd(), 8, 8).unwrap(), *b"here");
    assert_eq!(rig.read(addr + 8), *b"here");
}

#[test]
fn ipc_works_between_the_processes_of_one_host_only() {
    let rig = Rig::new(scenario("gpu", &[]), 1);
    let open = |host| rig.simulation.host(host).open_gpu(0).unwrap();
    let (neighbour, stranger, mut bytes) = (open("a"), open("b"), *b"ours");
    let (_, address) = (neighbour.alloc(1000), neighbour.alloc(16).unwrap());
    let stream = neighbour.create_stream().unwrap();
    unsafe { neighbour.copy(address + 5, address_of(&mut bytes), 4, stream) }.unwrap();
    rig.settle();
    assert_eq!(
        neighbour.export_ipc(address + 5).unwrap_err().code(),
        Code::INVALID_VALUE
    );
    let handle = neighbour.export_ipc(address).unwrap();
    assert_eq!(rig.read(rig.gpu.open_ipc(&handle).unwrap() + 5), *b"ours");
    assert_eq!(
        neighbour.open_ipc(&handle).unwrap_err().code(),
        Code::INVALID_CONTEXT
    );
    assert_eq!(
        stranger.open_ipc(&handle).unwrap_err().code(),
        Code::INVALID_HANDLE
    );
    assert_eq!(
        rig.gpu.open_ipc(&[0; 64]).unwrap_err().code(),
        Code::INVALID_VALUE
    );
}

#[test]
fn work_on_memory_that_was_freed_breaks_the_gpu() {
    let rig = Rig::new(scenario("gpu", &[]), 1);
    let (gpu, event) = (&rig.gpu, rig.gpu.create_event().unwrap());
    let [to, from] = [(); 2].map(|()| gpu.alloc(4).unwrap());
    unsafe {
        assert_eq!(
            gpu.copy(to, from, 5, rig.stream).unwrap_err().code(),
            Code::INVALID_VALUE
        );
        gpu.copy(to, from, 4, rig.stream).unwrap();
        gpu.free(from).unwrap();
        rig.settle();
        assert_eq!(
            gpu.query_event(event).unwrap_err().code(),
            Code::ILLEGAL_ADDRESS
        );
    }
    assert!(rig.has_found(FindingKind::RegionUnmapped));
}

#[test]
fn a_bad_gpu_in_a_scenario_is_refused_with_its_cause() {
    for (entry, cause) in [
        ("bar = 0", "from 64KiB"),
        ("nic = 'softverbs1'", "softverbs0"),
        ("ips = true", "`ipc`"),
    ] {
        let text = format!("[[host]]\nname = 'a'\n[[host.gpu]]\nname = 'gpu0'\n{entry}");
        let error = Scenario::parse(&text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
