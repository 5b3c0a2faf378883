//! Machines on which libibverbs is missing or of no use.

use std::process::Command;

use super::library::REQUIRED;
use super::{Ibverbs, Library};
use crate::{Errno, Error, Result};

const DEFINED: [&str; 4] = [
    "ibv_get_device_list",
    "ibv_free_device_list",
    "ibv_get_device_guid",
    "ibv_open_device",
];

/// Builds and loads `stand_in.c`, with the other symbols that a library must have, but `lacking`.
fn stand_in(
    list_errno: i32,
    devices: u8,
    open_errno: i32,
    lacking: &str,
) -> Result<&'static Library> {
    let mut source = include_str!("stand_in.c").to_owned();
    let mut versions = String::new();
    for version in [c"IBVERBS_1.0", c"IBVERBS_1.1"] {
        versions += &format!("{} {{\n", version.to_string_lossy());
        for (name, _) in REQUIRED
            .iter()
            .filter(|(name, own)| *own == version && *name != lacking)
        {
            versions += &format!("{name};\n");
            if !DEFINED.contains(name) {
                source += &format!("void {name}(void) {{ __builtin_trap(); }}\n");
            }
        }
        versions += "};\n";
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("library.c"), source).unwrap();
    std::fs::write(folder.path().join("versions"), versions).unwrap();
    let built = Command::new("cc")
        .current_dir(&folder)
        .args([
            "-Wall",
            "-Wextra",
            "-Werror",
            "-shared",
            "-fPIC",
            "library.c",
            "-o",
            "library.so",
        ])
        .arg("-Wl,--version-script=versions")
        .arg(format!("-DLIST_ERRNO={list_errno}"))
        .arg(format!("-DDEVICES={devices}"))
        .arg(format!("-DOPEN_ERRNO={open_errno}"))
        .status();
    assert!(built.unwrap().success());
    let library = Library::load(folder.path().join("library.so").as_os_str())?;
    Ok(Box::leak(Box::new(library)))
}

#[test]
fn a_missing_library_is_named() {
    let error = Library::load("libibverbs.so.missing".as_ref())
        .err()
        .unwrap();
    assert!(
        matches!(&error, Error::NoLibrary(why) if why.contains("libibverbs.so.missing")),
        "{error}"
    );
}

#[test]
fn a_missing_symbol_is_named() {
    let error = stand_in(0, 1, 0, "ibv_create_qp").err().unwrap();
    assert!(
        matches!(&error, Error::NoLibrary(why) if why.ends_with("lacks ibv_create_qp")),
        "{error}"
    );
}

#[test]
fn enosys_of_either_sign_means_no_kernel_support() {
    for errno in [libc::ENOSYS, -libc::ENOSYS] {
        let library = stand_in(errno, 0, 0, "").unwrap();
        let expected = Error::NoKernelSupport(Errno(errno));
        assert_eq!(library.devices().unwrap_err(), expected);
        assert_eq!(
            Ibverbs::open(library, "mlx5_0", None).unwrap_err(),
            expected
        );
    }
}

#[test]
fn an_empty_list_means_no_devices() {
    assert_eq!(
        stand_in(0, 0, 0, "").unwrap().devices(),
        Err(Error::NoDevices)
    );
}

#[test]
fn a_device_without_its_node_is_listed_and_says_how_to_pass_it_in() {
    let library = stand_in(0, 1, libc::ENOENT, "").unwrap();
    assert_eq!(
        library.devices().unwrap(),
        [crate::DeviceInfo::new("mlx5_0", 0x1122)]
    );

    let error = Ibverbs::open(library, "mlx5_0", None).unwrap_err();
    assert_eq!(error.errno(), Errno::ENOENT);
    assert!(
        error
            .to_string()
            .contains("/dev/infiniband/uverbs3 does not exist"),
        "{error}"
    );

    let error = Ibverbs::open(library, "mlx5_9", None).unwrap_err();
    assert_eq!(error.errno(), Errno::ENODEV);
    assert!(error.to_string().ends_with("only mlx5_0"), "{error}");
}
