//! Measures what softverbs costs besides time on the wire, for `benchmark/run`. Prints a JSON
//! object a line. Linux only, since it reads `/proc`.

use std::error::Error;
use std::fs;
use std::time::{Duration, Instant};

use softverbs_device::{Address, Host, Mtu, QpAttr, QpCaps, QpInit, QpType};
use softverbs_emulator::{EmulatedHost, Fabric, FabricOptions, Scenario, Simulation};
use softverbs_transport::{Bytes, Context, Message, Pipe};
use tokio::runtime::Builder;

type Outcome<T = f64> = Result<T, Box<dyn Error>>;

fn resident_kib() -> Outcome {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    Ok(line
        .and_then(|it| it.split_whitespace().next())
        .ok_or("no VmRSS")?
        .parse()?)
}

/// Of all threads, in seconds.
fn cpu_time() -> Outcome {
    let mut nanoseconds = 0.0;
    for thread in fs::read_dir("/proc/self/task")? {
        let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanoseconds += figures
            .split(' ')
            .next()
            .unwrap_or_default()
            .parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}

fn kib_per_idle_qp(host: &EmulatedHost) -> Outcome {
    const QPS: u32 = 10_000;
    let device = host.open(&host.devices()?[0].name)?;
    let (pd, (cq, _)) = (device.alloc_pd()?, device.create_cq(16, None)?);
    let caps = QpCaps {
        max_send_wr: 128,
        max_recv_wr: 128,
        ..QpCaps::default()
    };
    let address = Address::by_gid(1, 3, device.query_gids(1)?[3].gid);
    let before = resident_kib()?;
    for _ in 0..QPS {
        let pair = device.create_qp(pd, &QpInit::new(QpType::Rc, cq, cq, caps))?;
        QpAttr::towards(address, pair.number, Mtu::B4096).bring_up(
            &*device,
            pair.qp,
            QpType::Rc,
        )?;
    }
    Ok((resident_kib()? - before) / f64::from(QPS))
}

async fn connect(a: EmulatedHost, b: EmulatedHost) -> Outcome<(Pipe, Pipe)> {
    let listener = Context::new(b)?.listen("b:0").await?;
    let context = Context::builder().transport("ibv").build(a)?;
    Ok(tokio::try_join!(
        context.connect(listener.address()),
        listener.accept()
    )?)
}

async fn transfer((from, to): &(Pipe, Pipe), size: usize, count: usize) -> Outcome<()> {
    let tensor = Bytes::from(vec![7; size]);
    for _ in 0..count {
        tokio::try_join!(from.send(Message::new().tensor(tensor.clone())), to.recv())?;
    }
    Ok(())
}

async fn mib_grown_by_traffic(pipes: &(Pipe, Pipe)) -> Outcome {
    transfer(pipes, 1 << 20, 256).await?;
    let before = resident_kib()?;
    transfer(pipes, 1 << 20, 4096).await?;
    Ok((resident_kib()? - before).max(0.0) / 1024.0)
}

async fn idle_percent((_, to): &(Pipe, Pipe)) -> Outcome {
    let (before, span) = (cpu_time()?, Duration::from_secs(5));
    tokio::time::timeout(span, to.recv())
        .await
        .err()
        .ok_or("the idle pipe woke")?;
    Ok((cpu_time()? - before) / span.as_secs_f64() * 100.0)
}

fn simulated_case_ms() -> Outcome {
    let mut times = Vec::new();
    for seed in 0..201 {
        let start = Instant::now();
        Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()?
            .block_on(async {
                let simulation = Simulation::new(Scenario::builtin("lossy")?, seed);
                transfer(
                    &connect(simulation.host("a"), simulation.host("b")).await?,
                    16 << 10,
                    20,
                )
                .await
            })?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e3)
}

fn main() -> Outcome<()> {
    let print = |name: &str, value: f64, unit: &str, below: u32| {
        println!(r#"{{"name": {name:?}, "value": {value}, "unit": {unit:?}, "below": {below}}}"#);
    };
    let mut options = FabricOptions::default();
    options.scenario = Some(Scenario::builtin("two-hosts")?);
    options.name = Some(softverbs_tests::unique_name());
    let fabric = Fabric::open(options)?;
    print(
        "Memory of an idle QP, with 10,000 open",
        kib_per_idle_qp(&fabric.host("a")?)?,
        "KiB",
        4,
    );
    Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let pipes = connect(fabric.host("a")?, fabric.host("b")?).await?;
            print(
                "Memory growth over 4 GiB through a pipe",
                mib_grown_by_traffic(&pipes).await?,
                "MiB",
                4,
            );
            print(
                "CPU of an idle pipe's two ends and their devices",
                idle_percent(&pipes).await?,
                "% of a core",
                1,
            );
            Outcome::Ok(())
        })?;
    print(
        "A simulated case: connect and 20 messages of 16 KiB under `lossy`",
        simulated_case_ms()?,
        "ms",
        5,
    );
    Ok(())
}
