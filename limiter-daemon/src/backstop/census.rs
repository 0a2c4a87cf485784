//! Who is using how much of their limit, so that a cut starts from the factor that bites.

use limiter_core::units::Priority;

/// Bins for each halving of utilisation, and how many there are.
const BINS_PER_OCTAVE: f64 = 8.0;
const BINS: usize = 20 * 8;

/// Traffic is counted in both: the upstream's capacity is in requests, and the configured one in units.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Measure {
    #[default]
    Requests,
    Units,
}

/// An amount in each [`Measure`].
pub type Amount = [f64; 2];

/// Each priority's demand, binned by the part of its limit that a bucket asks for.
#[derive(Clone)]
pub struct Census(Box<[[Bin; BINS]; 4]>);

#[derive(Clone, Copy, Default)]
struct Bin {
    demand: Amount,
    /// What the same buckets' whole limits come to.
    limit: Amount,
}

impl Default for Census {
    fn default() -> Self {
        Self(Box::new([[Bin::default(); BINS]; 4]))
    }
}

impl Census {
    /// `demand` is a second's. `rate` is the units a second of the limit that fall to this host.
    pub fn add(&mut self, priority: Priority, demand: Amount, rate: f64) {
        let utilisation = demand[Measure::Units as usize] / rate;
        if utilisation > 0.0 {
            let bin = &mut self.0[priority as usize]
                [((-utilisation.log2() * BINS_PER_OCTAVE) as usize).min(BINS - 1)];
            for (measure, amount) in demand.into_iter().enumerate() {
                bin.demand[measure] += amount;
                bin.limit[measure] += amount / utilisation;
            }
        }
    }

    /// The factor at which `keep` of a priority's demand passes. A bucket that asks for less than
    /// that part of its limit is untouched.
    pub fn factor(&self, priority: Priority, keep: f64, measure: Measure) -> f64 {
        let bins = self.0[priority as usize]
            .iter()
            .map(|bin| (bin.demand[measure as usize], bin.limit[measure as usize]));
        let (demand, mut limits) = bins.clone().fold((0.0, 0.0), |sum, bin| (sum.0 + bin.0, sum.1 + bin.1));
        let mut left = demand * keep;
        let mut factor = keep;
        for (demand, limit) in bins.rev().filter(|&(demand, _)| demand > 0.0) {
            factor = left / limits;
            if factor <= demand / limit {
                break;
            }
            (left, limits) = (left - demand, (limits - limit).max(f64::MIN_POSITIVE));
        }
        factor.min(0.999)
    }
}
