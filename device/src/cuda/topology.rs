//! Which NICs are nearest to a GPU in the PCI tree.

use std::fs;
use std::path::Path;

/// The NICs whose paths from the root share the most with the GPU's, and then its NUMA node.
pub(super) fn nearest_nics(sysfs: &Path, bus_id: &str) -> Vec<String> {
    let gpu = sysfs
        .join("bus/pci/devices")
        .join(bus_id.to_ascii_lowercase());
    let Ok(gpu) = gpu.canonicalize() else {
        return Vec::new();
    };
    let numa_node = |device: &Path| fs::read(device.join("numa_node")).ok();
    let rate = |nic: fs::DirEntry| {
        let device = nic.path().join("device").canonicalize().ok()?;
        let shared = gpu.iter().zip(&device).take_while(|(a, b)| a == b).count();
        let closeness = (shared, numa_node(&device) == numa_node(&gpu));
        Some((closeness, nic.file_name().into_string().ok()?))
    };
    let nics = fs::read_dir(sysfs.join("class/infiniband")).into_iter();
    let mut nics: Vec<_> = nics.flatten().flatten().filter_map(rate).collect();
    nics.sort();
    let best = nics.last().map(|(closeness, _)| *closeness);
    nics.retain(|(closeness, _)| Some(*closeness) == best);
    nics.into_iter().map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_shared_switch_beats_a_shared_numa_node_which_beats_nothing() {
        let sysfs = tempfile::tempdir().unwrap();
        let add = |link: &str, place: &str, numa_node: &str| {
            let (link, device) = (sysfs.path().join(link), sysfs.path().join(place));
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("numa_node"), numa_node).unwrap();
            symlink(device, link).unwrap();
        };
        add(
            "bus/pci/devices/0000:3b:00.0",
            "devices/pci0/switch/gpu",
            "0",
        );
        add("bus/pci/devices/0000:af:00.0", "devices/pci9/gpu", "1");
        add("class/infiniband/mlx5_0/device", "devices/pci0/nic", "0");
        add(
            "class/infiniband/mlx5_1/device",
            "devices/pci0/switch/nic",
            "0",
        );
        add("class/infiniband/mlx5_2/device", "devices/pci8/nic", "1");
        assert_eq!(nearest_nics(sysfs.path(), "0000:3B:00.0"), ["mlx5_1"]);
        assert_eq!(nearest_nics(sysfs.path(), "0000:AF:00.0"), ["mlx5_2"]);
        assert!(nearest_nics(sysfs.path(), "0000:00:00.0").is_empty());
    }
}
