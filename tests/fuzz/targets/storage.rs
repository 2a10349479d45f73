#![no_main]

use ribs_fuzz::storage::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.check)(input);
});
