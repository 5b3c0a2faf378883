//! The source of `libcuda.so.1`, whose every function jumps to the core's `softverbs_NAME`.
//!
//! The core cannot have CUDA's names itself: it is in every program, and would hide a real driver.

use std::collections::BTreeSet;

const PREFIX: &str = "softverbs_";

/// Assembly for each function of CUDA's that is among the strings of `core`.
pub(crate) fn forwarders(core: &[u8], architecture: &str) -> String {
    let jump = match architecture {
        "aarch64" => |name: &str| format!("b {PREFIX}{name}"),
        _ => |name: &str| format!("jmp {PREFIX}{name}@PLT"),
    };
    let is_cudas = |name: &&str| {
        let rest = name.strip_prefix("cu").unwrap_or_default();
        rest.starts_with(char::is_uppercase)
            && rest.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let strings = core.split(|&byte| byte == 0);
    let names =
        strings.filter_map(|string| str::from_utf8(string.strip_prefix(PREFIX.as_bytes())?).ok());
    let define = |name| {
        format!(
            ".p2align 2\n.globl {name}\n.type {name}, %function\n{name}: {}\n",
            jump(name)
        )
    };
    let names: BTreeSet<_> = names.filter(is_cudas).collect();
    names.into_iter().map(define).collect()
}
