//! Conversions between the C types and the crate's own, in both directions.

mod attributes;
mod work;

use std::ffi::c_char;

pub use work::{Handles, Pointers};

/// The text in a C array, up to its terminator if it has one.
pub fn read_name(array: &[c_char]) -> String {
    let bytes = array.iter().map(|c| c.to_ne_bytes()[0]);
    let bytes: Vec<u8> = bytes.take_while(|byte| *byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A terminated C array with as much of `text` as fits.
pub fn write_name<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    for (slot, byte) in array[..N - 1].iter_mut().zip(text.bytes()) {
        *slot = c_char::from_ne_bytes([byte]);
    }
    array
}
