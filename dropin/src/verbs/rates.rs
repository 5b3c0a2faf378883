//! Conversions of `enum ibv_rate`.

use std::ffi::c_int;

export!("IBVERBS_1.0": ibv_rate_to_mult, mult_to_ibv_rate);
export!("IBVERBS_1.1": ibv_rate_to_mbps, mbps_to_ibv_rate);

const NONE: c_int = -1;
const RATE_MAX: c_int = 0;

/// The enum's value, its multiple of 2.5 Gb/s, and its signalling rate in Mb/s.
const RATES: &[(c_int, c_int, c_int)] = &[
    (2, 1, 2_500),
    (3, 4, 10_000),
    (4, 12, 30_000),
    (5, 2, 5_000),
    (6, 8, 20_000),
    (7, 16, 40_000),
    (8, 24, 60_000),
    (9, 32, 80_000),
    (10, 48, 120_000),
    (11, NONE, 14_062),
    (12, NONE, 56_250),
    (13, NONE, 112_500),
    (14, NONE, 168_750),
    (15, NONE, 25_781),
    (16, NONE, 103_125),
    (17, NONE, 206_250),
    (18, NONE, 309_375),
    (19, 11, 28_125),
    (20, 20, 53_125),
    (21, 160, 425_000),
    (22, 240, 637_500),
    (23, 320, 850_000),
    (24, 480, 1_275_000),
];

extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    let row = RATES.iter().find(|row| row.0 == rate);
    row.map_or(NONE, |row| row.1)
}

extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    let row = RATES.iter().find(|row| row.0 == rate);
    row.map_or(NONE, |row| row.2)
}

extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    let row = RATES.iter().find(|row| row.1 == multiple && row.1 != NONE);
    row.map_or(RATE_MAX, |row| row.0)
}

extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    let row = RATES.iter().find(|row| row.2 == mbps);
    row.map_or(RATE_MAX, |row| row.0)
}
