//! How fast a card is: by its attributes, and by a short measurement that is kept beside the kernels.

use std::env;
use std::time::Instant;

use sha2::{Digest, Sha256};

use super::activity::Counter;
use super::budget::Account;
use super::cache::{self, Kind};
use super::context::{Card, Device};
use super::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
};
use super::error::Result;
use super::exit;
use super::staging::Staging;
use super::stream::Stream;

/// The variable that gives all three rates, in place of the card's.
const RATES_VARIABLE: &str = "DATAFUSION_CUDA_RATES";
/// The part of its memory's peak bandwidth that a kernel reaches.
const REACHED_SHARE: f64 = 0.9;
/// Each measurement is the best of so many, as the machine may be busy.
const TRIES: usize = 12;
const COPY_BYTES: usize = 2 << 20;
/// A slower launch has waited for another program's turn on the card, and says nothing of later ones.
const SLOWEST_LAUNCH_SECONDS: f64 = 100e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rates {
    /// The bytes a second that kernels read.
    pub memory: f64,
    /// The bytes a second that cross from the host.
    pub link: f64,
    /// The time to queue the least of work, and wait for it.
    pub launch_seconds: f64,
}

impl Rates {
    /// Those of a middling card, for one that has not started.
    pub const ASSUMED: Self = Self {
        memory: 900e9,
        link: 25e9,
        launch_seconds: 8e-6,
    };

    fn parse(text: &str) -> Option<Self> {
        let numbers = text.split(',').map(|number| number.trim().parse().ok());
        let numbers = numbers.map(|number| number.filter(|it: &f64| it.is_normal() && *it > 0.));
        let [memory, link, launch_seconds] = numbers.collect::<Option<Vec<_>>>()?[..] else {
            return None;
        };
        Some(Self {
            memory,
            link,
            launch_seconds,
        })
    }

    fn is_of_idle_card(&self) -> bool {
        self.launch_seconds <= SLOWEST_LAUNCH_SECONDS
    }

    fn given() -> Option<Self> {
        let text = env::var(RATES_VARIABLE).ok()?;
        let rates = Self::parse(&text);
        if rates.is_none() {
            log::warn!(
                "{RATES_VARIABLE} is three numbers such as 900e9,25e9,8e-6, and not {text:?}"
            );
        }
        rates
    }
}

impl Device {
    /// They are the card's own once it is ready.
    pub(crate) fn rates(&self) -> Rates {
        self.0.rates.get().copied().unwrap_or(Rates::ASSUMED)
    }

    pub(super) fn find_rates(&self) -> Result<()> {
        let rates = match Rates::given() {
            Some(rates) => rates,
            None => exit::delaying(|| self.kept_rates())?,
        };
        self.0.rates.get_or_init(|| rates);
        Ok(())
    }

    fn kept_rates(&self) -> Result<Rates> {
        let card = format!("rates {} {}", self.0.ordinal, self.name());
        self.rates_kept_as(&cache::name_of(Sha256::new_with_prefix(card)))
    }

    fn rates_kept_as(&self, name: &str) -> Result<Rates> {
        let kept = cache::get().and_then(|cache| cache.read(name, Kind::Fixed));
        let kept = kept.and_then(|text| Rates::parse(str::from_utf8(&text).ok()?));
        if let Some(rates) = kept.filter(Rates::is_of_idle_card) {
            return Ok(rates);
        }
        let rates = self.measure()?;
        if let Some(cache) = cache::get() {
            let text = format!("{},{},{}", rates.memory, rates.link, rates.launch_seconds);
            cache.write(name, Kind::Fixed, text.as_bytes());
        }
        Ok(rates)
    }

    fn measure(&self) -> Result<Rates> {
        let card = Card::find(self.0.ordinal)?;
        let attribute = |which| card.attribute(which).map_or(0., f64::from);
        // The clock is in kilohertz, and each cycle makes two transfers.
        let peak = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
            * 2e3
            * (attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8.);
        let stream = Stream::new(
            Account::new(Default::default(), *self),
            Staging::LARGEST,
            true,
        )?;
        let (mut copy, mut launch, zeros) = (u64::MAX, f64::MAX, vec![0_u8; COPY_BYTES]);
        for _ in 0..TRIES {
            let mut buffer = stream.upload(&zeros)?;
            stream.synchronize()?;
            copy = copy.min(stream.take_count(Counter::CopyTime));
            let start = Instant::now();
            stream.fill(&mut buffer, 0, 4, 1)?;
            stream.synchronize()?;
            launch = launch.min(start.elapsed().as_secs_f64());
        }
        Ok(Rates {
            memory: Some(peak * REACHED_SHARE)
                .filter(|rate| *rate > 0.)
                .unwrap_or(Rates::ASSUMED.memory),
            link: match copy {
                0 => Rates::ASSUMED.link,
                nanoseconds => COPY_BYTES as f64 / nanoseconds as f64 * 1e9,
            },
            launch_seconds: launch,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_three_positive_numbers() {
        assert_eq!(Rates::parse("900e9, 25e9,8e-6"), Some(Rates::ASSUMED));
        for text in ["", "1,2", "1,2,3,4", "1,0,3", "1,-2,3", "1,inf,3", "1,x,3"] {
            assert_eq!(Rates::parse(text), None, "{text}");
        }
    }

    #[test]
    fn only_an_idle_cards_measurement_is_used_again() {
        let (device, cache) = (Device::open(0).unwrap(), cache::get().unwrap());
        let after = |text: &str| {
            cache.write("rates-of-a-test", Kind::Fixed, text.as_bytes());
            device.rates_kept_as("rates-of-a-test").unwrap()
        };
        assert_eq!(after("900e9,25e9,8e-6"), Rates::ASSUMED);
        let rates = after("1,1,350e-6");
        assert!(rates.memory > 1e10 && rates.link > 1e6, "{rates:?}");
        assert!(rates.launch_seconds < 0.1, "{rates:?}");
        let kept = cache.read("rates-of-a-test", Kind::Fixed).unwrap();
        assert_eq!(Rates::parse(str::from_utf8(&kept).unwrap()), Some(rates));
    }
}
