//! The C faces of the softverbs emulator: libibverbs and librdmacm.
