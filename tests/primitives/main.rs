//! The primitives against host references, on the GPU or on the emulator.

mod group;
mod join;
mod order;
mod scan;

use datafusion_cuda::primitives::{Device, Stream};
use rand::SeedableRng;
use rand::rngs::StdRng;

fn stream() -> Stream {
    Device::open(0).and_then(|device| device.stream()).unwrap()
}

fn seeded(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

/// Picks the size of a test's input: the emulator is far slower than a card.
fn size(emulated: usize, on_a_card: usize) -> usize {
    match stream().device().name().contains("emulated") {
        true => emulated,
        false => on_a_card,
    }
}
