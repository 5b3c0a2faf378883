//! Random worlds, judged by a model of its own of which ports reach each other.

use std::fmt::Write;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use softverbs_emulator::Scenario;
use softverbs_tests::seeded;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Network {
    LinkLocal,
    V4(u8),
    V6(u8),
}

#[derive(Clone, Debug)]
struct Device {
    /// TOML that makes it useless, or nothing.
    defect: &'static str,
    infiniband: bool,
    mtu: u32,
    /// The network, and whether it is RoCE v2.
    gids: Vec<(Network, bool)>,
    first_index: usize,
    pkeys: Vec<u16>,
    rail: u32,
    limits: &'static str,
}

fn device() -> impl Strategy<Value = Device> {
    let defects = vec![
        "state = 'down'",
        "state = 'init'",
        "device_node = false",
        "missing = ['rc']",
    ];
    let networks = [
        Network::LinkLocal,
        Network::V4(1),
        Network::V4(2),
        Network::V6(1),
    ];
    let gids = networks
        .into_iter()
        .flat_map(|net| [(net, false), (net, true)]);
    let pkeys = vec![
        vec![0x7fff],
        vec![0x7fff, 0x8001],
        vec![0x0001],
        vec![0x8002, 0xffff],
    ];
    let limits = vec![
        "",
        "max_qp = 1, max_cq = 1, max_mr = 1, max_pd = 1",
        "max_qp_wr = 2, max_sge = 1, max_inline_data = 0",
        "max_cqe = 3, max_qp_rd_atom = 1, max_inline_data = 64",
        "max_msg_sz = 4096, max_mr_size = 16384",
    ];
    let parts = (
        prop_oneof![4 => Just(""), 1 => select(defects)],
        prop::bool::weighted(0.2),
        select(vec![256, 1024, 4096]),
        subsequence(Vec::from_iter(gids), 0..5).prop_shuffle(),
        0..5_usize,
        prop_oneof![3 => Just(vec![0xffff]), 1 => select(pkeys)],
        prop_oneof![4 => Just(0), 1 => Just(1)],
        select(limits),
    );
    parts.prop_map(
        |(defect, infiniband, mtu, gids, first_index, pkeys, rail, limits)| Device {
            defect,
            infiniband,
            mtu,
            gids,
            first_index,
            pkeys,
            rail,
            limits,
        },
    )
}

type Host = (Vec<Device>, &'static str);

fn host() -> impl Strategy<Value = Host> {
    let memlock = select(vec!["", "memlock = '64KiB'", "memlock = '1MiB'"]);
    (prop::collection::vec(device(), 1..4), memlock)
}

fn scenario(hosts: &[Host; 2]) -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    for (h, (name, (devices, memlock))) in ["a", "b"].into_iter().zip(hosts).enumerate() {
        writeln!(text, "[[host]]\nname = '{name}'\n{memlock}")?;
        writeln!(
            text,
            "[[host.interface]]\nname = 'mgmt'\naddresses = ['10.99.0.{}/24']",
            h + 1
        )?;
        for (d, device) in devices.iter().enumerate() {
            let Device {
                defect,
                mtu,
                pkeys,
                rail,
                limits,
                ..
            } = device;
            writeln!(
                text,
                "[[host.device]]\nname = 'nic{d}'\n{defect}\nmtu = {mtu}"
            )?;
            writeln!(
                text,
                "pkeys = {pkeys:?}\nrail = {rail}\nlimits = {{ {limits} }}"
            )?;
            if device.infiniband {
                writeln!(text, "link_layer = 'infiniband'")?;
                continue;
            }
            let node = 10 * h + d + 1;
            write!(text, "gids = [")?;
            for (place, (network, v2)) in device.gids.iter().enumerate() {
                let address = match network {
                    Network::LinkLocal => format!("fe80::{node}"),
                    Network::V4(net) => format!("10.0.{net}.{node}/24"),
                    Network::V6(net) => format!("fd00:{net}::{node}/64"),
                };
                let (index, version) = (device.first_index + 2 * place, 1 + u8::from(*v2));
                write!(
                    text,
                    "{{ index = {index}, address = '{address}', type = 'v{version}' }}, "
                )?;
            }
            writeln!(text, "]")?;
        }
    }
    Ok(text)
}

fn reach(a: &Device, b: &Device) -> bool {
    let partition = |&x: &u16| {
        b.pkeys
            .iter()
            .any(|&y| (x ^ y) & 0x7fff == 0 && (x | y) >= 0x8000)
    };
    let healthy = a.defect.is_empty() && b.defect.is_empty();
    if !healthy
        || a.rail != b.rail
        || a.infiniband != b.infiniband
        || !a.pkeys.iter().any(partition)
    {
        return false;
    }
    let pairs = || {
        a.gids
            .iter()
            .flat_map(|x| b.gids.iter().map(move |y| (*x, *y)))
    };
    let has_subnet = |d: &Device| d.gids.iter().any(|(net, _)| *net != Network::LinkLocal);
    let shared = pairs().any(|((x, _), (y, _))| x == y && x != Network::LinkLocal);
    let one_link = shared || !has_subnet(a) || !has_subnet(b);
    a.infiniband
        || pairs().any(|((x, x_v2), (y, y_v2))| {
            let family = matches!(x, Network::V4(_)) == matches!(y, Network::V4(_));
            let routed = x_v2 && x != Network::LinkLocal && y != Network::LinkLocal;
            x_v2 == y_v2 && family && (one_link || routed)
        })
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn rdma_is_used_whenever_a_path_exists(hosts in [host(), host()], seed: u64) {
        let text = scenario(&hosts).unwrap();
        let usable = hosts[0].0.iter().any(|a| hosts[1].0.iter().any(|b| reach(a, b)));
        let world = Scenario::parse(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
        let (path, warnings) = simulate_seed(world, seed, async |world| {
            let pair = Pair::new(world).await;
            pair.exchange(&[8, 70_000]).await;
            assert_eq!(pair.a.counters().failovers, 0);
            (pair.a.path(), pair.contexts[1].warnings())
        });
        let expected = if usable { "ibv + rdma" } else { "tcp + basic" };
        prop_assert_eq!(path.to_string(), expected, "{:#}\n{}", path, text);
        if !usable {
            let reason = path.why_not("ibv").unwrap();
            prop_assert!(reason.contains("host") && warnings[0].ends_with(reason), "{warnings:?}");
        }
    }
}
