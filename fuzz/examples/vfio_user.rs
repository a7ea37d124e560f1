//! `scripts/fuzz vfio_user`

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    uhca_fuzz::vfio_user(input);
});
