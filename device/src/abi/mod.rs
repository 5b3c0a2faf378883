//! The C types and constants of libibverbs, as of rdma-core 65, under their C names. Not public
//! API: the real backend calls through them, and the drop-in library answers through them.
//!
//! C enums are integers here, since a C program may store any value in one. Every struct's
//! `Default` is all zeroes.
#![allow(
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    reason = "the names are C's, and the man pages describe them"
)]
#![allow(unsafe_code, reason = "C structs are zeroed, and C unions are read")]

/// Declares C structs, and lists their layouts in `LAYOUTS` for the test against the headers.
macro_rules! c_structs {
    ($($(#[$meta:meta])* $kind:ident $name:ident { $($field:ident: $type:ty,)+ })+) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub $kind $name { $(pub $field: $type,)+ }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: zero is valid for integers, raw pointers and optional functions,
                    // which is all that these types hold.
                    unsafe { std::mem::zeroed() }
                }
            }
        )+

        #[cfg(all(test, target_os = "linux"))]
        pub(super) const LAYOUTS: &[super::tests::Layout] = &[$(super::tests::Layout {
            kind: stringify!($kind),
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$(
                (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
            )+],
        },)+];
    };
}

/// Declares C constants, and lists them in `CONSTANTS` for the test against the headers.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(all(test, target_os = "linux"))]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)+)+];
    };
}

/// A pointer to a C function, which may be null.
macro_rules! c_fn {
    (($($argument:ty),* $(,)?) $(-> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}

mod attributes;
pub mod cm;
mod constants;
mod context;
mod convert;
mod objects;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod work;

pub use attributes::*;
pub use constants::*;
pub use context::*;
pub use convert::{Handles, Pointers, read_name, write_name};
pub use objects::*;
pub use work::*;

/// A slot for a function that neither side of this project calls or provides.
pub type Unused = c_fn!(());
