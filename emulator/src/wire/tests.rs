//! Our packet formats against captures of the Linux kernel's.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::Path;

use pcap_file::pcap::PcapReader;

use super::*;

/// The network headers and the packet of every captured frame.
fn captured() -> Vec<(Network, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/wire");
    let files = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut packets = Vec::new();
    for path in files.filter(|path| path.extension().is_some_and(|ending| ending == "pcap")) {
        let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
        while let Some(frame) = reader.next_packet() {
            let ip = frame.unwrap().data[14..].to_vec();
            let word = |at: usize| u16::from_be_bytes([ip[at], ip[at + 1]]);
            let gid = |at: usize| IpAddr::from(*ip[at..].first_chunk::<4>().unwrap()).into();
            let network = Network {
                source: gid(12),
                destination: gid(16),
                source_port: word(20),
                id: word(4),
                hop_limit: ip[8],
                traffic_class: ip[1],
                flow_label: 0,
            };
            let packet = &ip[28..usize::from(word(2))];
            assert_eq!(network.encode(packet.len())[..], ip[..28]);
            packets.push((network, packet.to_vec()));
        }
    }
    assert_eq!(packets.len(), 110);
    packets
}

#[test]
fn the_kernels_packets_pass_the_icrc_check() {
    for (network, packet) in captured() {
        assert!(
            icrc::is_intact(&network, &packet),
            "{:?}",
            Packet::decode(&packet)
        );
    }
}

#[test]
fn the_kernels_packets_encode_again_to_the_same_bytes() {
    for (network, bytes) in captured() {
        let Packet { header, payload } = Packet::decode(&bytes).unwrap();
        let mut again = vec![0xaa; header.packet_length(payload.len())];
        header
            .encode(payload.len(), &mut again)
            .copy_from_slice(payload);
        icrc::seal(&network, &mut again);
        assert_eq!(again, bytes, "{header:?}");
    }
}

#[test]
fn a_flipped_bit_fails_the_icrc_check_unless_a_router_may_change_it() {
    let (network, packet) = captured()
        .into_iter()
        .find(|(_, packet)| packet.len() == 80)
        .unwrap();
    for bit in 0..packet.len() * 8 {
        let mut flipped = packet.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(
            icrc::is_intact(&network, &flipped),
            bit / 8 == 4,
            "bit {bit}"
        );
    }
}

#[test]
fn a_packet_cut_inside_its_headers_is_refused() {
    for (_, bytes) in captured() {
        let headers = Packet::decode(&bytes).unwrap().header.packet_length(0);
        assert!((0..headers).all(|length| Packet::decode(&bytes[..length]).is_err()));
    }
}

#[test]
fn sequence_numbers_compare_across_the_wrap() {
    assert_eq!(psn_add(0xff_fffe, 3), 1);
    assert_eq!(psn_distance(0xff_fffe, 1), 3);
    assert_eq!(psn_distance(1, 0xff_fffe), -3);
}

#[test]
fn the_icrc_gives_away_the_ip_identification_and_still_catches_a_flipped_bit() {
    for (network, mut packet) in captured() {
        let unseen = Network { id: 0, ..network };
        assert_eq!(icrc::find_id(&unseen, &packet), Some(network.id));
        packet[9] ^= 1;
        assert_eq!(icrc::find_id(&unseen, &packet), None);
    }
}
