//! Which channel each world leads to, and what the pipe says about it.

use softverbs_device::gpu;
use softverbs_emulator::{Report, Scenario};
use softverbs_transport::{Builder, CUDA_CHANNELS, Context, Error, Message};

use crate::ends::{End, GPU, Place, Trip, pattern};
use crate::simulated::{converse, ends, scenario, simulate};

const LEN: usize = 300_000;

/// What came of sending two tensors each way.
struct Outcome {
    /// The one channel that brought them to each end.
    channels: [&'static str; 2],
    warnings: String,
    report: Report,
}

fn outcome(world: Scenario, settings: Builder, trip: Trip) -> Outcome {
    let peer = world.hosts().last().unwrap().to_string();
    simulate(world, 1, async |simulation| {
        let pair = ends(simulation, settings, &peer).await;
        let both = converse(pair, async |end| {
            end.round_trip(&[trip]).await;
            end.round_trip(&[trip]).await;
        });
        let both = both.await;
        let channel = |end: &End| {
            assert_eq!(end.pipe.counters().failovers, 0);
            let carried_all = |name: &&str| end.carried_by(name) == 2 * trip.len as u64;
            CUDA_CHANNELS
                .iter()
                .copied()
                .find(carried_all)
                .unwrap_or("several")
        };
        Outcome {
            channels: both.each_ref().map(channel),
            warnings: both.iter().flat_map(|end| end.context.warnings()).collect(),
            report: simulation.report(),
        }
    })
}

#[track_caller]
fn assert_chosen(world: Scenario, channel: &str, reasons: &[&str]) -> Report {
    let Outcome {
        channels,
        warnings,
        report,
    } = outcome(world, Context::builder(), Trip::between(LEN, GPU));
    assert_eq!(channels, [channel; 2], "{warnings}");
    assert_eq!(warnings.is_empty(), reasons.is_empty(), "{warnings}");
    assert!(
        reasons.iter().all(|reason| warnings.contains(reason)),
        "{warnings}"
    );
    report
}

/// How often the busiest process has made a call.
pub(crate) fn calls(report: &Report, name: &str) -> u64 {
    report.calls.get(name).copied().unwrap_or(0)
}

/// A built-in scenario with some of its text replaced.
pub(crate) fn edited(name: &str, old: &str, new: &str) -> Scenario {
    let text = Scenario::builtin_text(name).unwrap();
    assert!(text.contains(old));
    Scenario::parse(&text.replace(old, new)).unwrap()
}

#[test]
fn gpu_uses_gpudirect_by_dma_buf() {
    let report = assert_chosen(scenario("gpu", &[]), "cuda-gdr", &[]);
    assert!(
        calls(&report, "ibv_reg_dmabuf_mr") > 0 && calls(&report, "cuFlushGPUDirectRDMAWrites") > 0
    );
}

#[test]
fn peer_memory_serves_where_there_is_no_dma_buf_and_an_ordered_gpu_is_not_flushed() {
    let report = assert_chosen(
        edited("gpu", "needs_flush = true", "dma_buf = false"),
        "cuda-gdr",
        &[],
    );
    assert_eq!(
        calls(&report, "ibv_reg_dmabuf_mr") + calls(&report, "cuFlushGPUDirectRDMAWrites"),
        0
    );
}

#[test]
fn gpu_one_host_uses_ipc_and_maps_each_outbox_once() {
    let report = assert_chosen(scenario("gpu-one-host", &[]), "cuda-ipc", &[]);
    assert_eq!(calls(&report, "cuIpcOpenMemHandle"), 1);
    assert_eq!(
        calls(&report, "cuDevicePrimaryCtxRetain"),
        1,
        "of the two GPUs"
    );
}

#[test]
fn gpu_no_peermem_stages_unless_it_has_dma_buf() {
    assert_chosen(
        scenario("gpu-no-peermem", &[]),
        "cuda-staged",
        &["EFAULT", "load nvidia_peermem"],
    );
    assert_chosen(
        edited("gpu-no-peermem", "dma_buf = false", ""),
        "cuda-gdr",
        &[],
    );
}

#[test]
fn gpu_acs_stages_without_breaking_a_lane() {
    assert_chosen(
        scenario("gpu-acs", &[]),
        "cuda-staged",
        &["LOC_PROT_ERR", "turn off PCI access control"],
    );
}

#[test]
fn gpu_ipc_blocked_takes_the_next_channel_and_says_why() {
    let reasons = ["cuIpcOpenMemHandle", "separate containers"];
    // Simulated processes share no memory, so they have lanes. Real ones have none, and stage.
    let report = assert_chosen(scenario("gpu-ipc-blocked", &[]), "cuda-gdr", &reasons);
    assert_eq!(
        calls(&report, "cuIpcOpenMemHandle"),
        1,
        "a refusal is remembered"
    );
    let world = edited("gpu-ipc-blocked", "ipc = false", "ipc = false\nacs = true");
    assert_chosen(world, "cuda-staged", &reasons);
}

#[test]
fn the_choice_is_for_each_pair_of_places() {
    let trip = Trip {
        through: Place::Cpu,
        ..Trip::between(LEN, GPU)
    };
    let chosen = |world, settings| outcome(scenario(world, &[]), settings, trip).channels;
    assert_eq!(chosen("gpu", Context::builder()), ["cuda-gdr"; 2]);
    assert_eq!(
        chosen("gpu", Context::builder().transport("tcp")),
        ["cuda-staged"; 2]
    );
    assert_eq!(
        chosen("gpu-one-host", Context::builder().exclude("rdma", "none")),
        ["cuda-staged"; 2]
    );
}

#[test]
fn a_failing_call_of_a_fast_path_leads_to_staging() {
    let cases = [
        ("gpu", "cuFlushGPUDirectRDMAWrites"),
        ("gpu-one-host", "cuIpcGetMemHandle"),
        ("gpu-one-host", "cuMemGetAddressRange"),
    ];
    for (world, call) in cases {
        let world = scenario(
            world,
            &[&format!("fail call={call}"), "fail call=ibv_reg_dmabuf_mr"],
        );
        let world = Scenario::parse(
            &world
                .to_string()
                .replace("\"gpu1\"", "\"gpu1\"\nacs = true"),
        )
        .unwrap();
        assert_chosen(world, "cuda-staged", &[call]);
    }
}

#[test]
fn the_nic_nearest_to_the_gpu_carries_its_tensors() {
    let host = |name| {
        format!(
            "[[host]]\nname = '{name}'\ndevice = [{{ name = 'far' }}, {{ name = 'near' }}]\n\
             gpu = [{{ name = 'gpu0', nic = 'near' }}]\n"
        )
    };
    let world = Scenario::parse(&(host("a") + &host("b"))).unwrap();
    simulate(world, 1, async |simulation| {
        let pair = ends(simulation, Context::builder(), "b").await;
        assert_eq!(pair.0.pipe.path().lanes.len(), 2);
        let [end, _] = converse(pair, async |end| {
            end.round_trip(&[Trip::between(1, GPU)]).await;
            simulation
                .inject(
                    "complete status=REM_OP_ERR opcode=RDMA_WRITE device=far"
                        .parse()
                        .unwrap(),
                )
                .unwrap();
            end.round_trip(&[Trip::between(LEN, GPU); 3]).await;
        })
        .await;
        assert_eq!(
            (end.carried_by("cuda-gdr"), simulation.report().faults_fired),
            (3 * LEN as u64 + 1, 0)
        );
    });
}

#[test]
fn a_demanded_channel_fails_rather_than_fall_back() {
    simulate(scenario("gpu-acs", &[]), 1, async |simulation| {
        let (mut ours, theirs) =
            ends(simulation, Context::builder().channel("cuda-gdr"), "b").await;
        ours.launch(&[Trip::between(LEN, GPU)]).await;
        let error = theirs.pipe.recv().await.unwrap_err();
        assert!(
            matches!(error, Error::NoPath { .. }) && error.to_string().contains("ACS"),
            "{error}"
        );

        let context = Context::builder()
            .channel("cuda-ipc")
            .build(simulation.host("a"))
            .unwrap();
        let peer = Context::new(simulation.host("b")).unwrap();
        let listener = peer.listen("b:0").await.unwrap();
        let error = context.connect(listener.address()).await.unwrap_err();
        assert!(
            error
                .to_string()
                .contains("cuda-ipc: the peer is on another machine"),
            "{error}"
        );
    });
}

#[test]
fn a_host_with_no_gpu_gets_a_typed_error_and_can_still_receive_from_one() {
    let world = "[[host]]\nname = 'a'\ngpu = [{ name = 'gpu0', acs = true }]\n[[host]]\nname = 'b'";
    simulate(Scenario::parse(world).unwrap(), 1, async |simulation| {
        let [ours, theirs] = ["a", "b"].map(|host| Context::new(simulation.host(host)).unwrap());
        assert!(matches!(
            theirs.gpu(0),
            Err(Error::Gpu(gpu::Error::NoDriver(_)))
        ));
        assert!(matches!(
            ours.gpu(1),
            Err(Error::Gpu(gpu::Error::NoSuchGpu {
                ordinal: 1,
                count: 1,
                ..
            }))
        ));
        let listener = theirs.listen("b:0").await.unwrap();
        let pipe = ours.connect(listener.address()).await.unwrap();
        assert_eq!(calls(&simulation.report(), "cuDevicePrimaryCtxRetain"), 0);

        let (mut end, bytes) = (End::new(ours, pipe, 0), pattern(1, 3 << 20));
        let tensor = end.tensor(GPU, &bytes).await;
        end.pipe.send(Message::new().tensor(tensor)).await.unwrap();
        let message = listener.accept().await.unwrap().recv().await.unwrap();
        assert!(message.tensors[0].bytes().unwrap() == &bytes);
    });
}
