#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softverbs_fuzz::watch(
    softverbs_fuzz::scenario::run,
    input
));
