//! Builds the drop-in libraries, for the command to carry inside it.
//!
//! Cargo cannot link a library with symbol versions, nor hand one crate's artifact to another. So
//! a nested cargo builds `softverbs-dropin` as an archive, and the C compiler links that.

mod archive;
mod cuda;
mod link;

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let libraries = if only_checking() {
        // A file that never exists, so that the next real build runs this again.
        watch(&out.join("skipped"));
        Vec::new()
    } else if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        watch(Path::new("build"));
        link::all(&archive::build(&out.join("archive"))?, &out)?
    } else {
        Vec::new()
    };

    let (mut hasher, mut list) = (DefaultHasher::new(), String::new());
    for name in libraries {
        let path = out.join(name);
        fs::read(&path)?.hash(&mut hasher);
        list += &format!("({name:?}, include_bytes!({path:?})),");
    }
    let hash = format!("{:016x}", hasher.finish());
    let source =
        format!("const HASH: &str = {hash:?}; static FILES: &[(&str, &[u8])] = &[{list}];");
    Ok(fs::write(out.join("libraries.rs"), source)?)
}

/// Whether cargo will make no program, and so need not wait for the libraries. It does not say,
/// so this reads its command line; `cargo clippy` runs `cargo check`.
fn only_checking() -> bool {
    let cargo = format!("/proc/{}/cmdline", std::os::unix::process::parent_id());
    let line = fs::read_to_string(cargo).unwrap_or_default();
    matches!(line.split('\0').nth(1), Some("check" | "c" | "doc"))
        || env::var_os("DOCS_RS").is_some()
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

fn run(command: &mut Command) -> Result {
    let status = command.status();
    match status.map_err(|error| format!("cannot run {command:?}: {error}"))? {
        status if status.success() => Ok(()),
        status => Err(format!("{command:?} failed with {status}").into()),
    }
}
