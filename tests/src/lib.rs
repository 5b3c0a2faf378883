//! Suites that cross the softverbs crates.
