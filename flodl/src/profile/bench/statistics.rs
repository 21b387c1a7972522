//! Quantiles, which a few slow samples do not move.

/// Numbers in rising order. There must be at least one.
#[derive(Clone, Debug)]
pub(super) struct Sorted(Vec<f64>);

impl FromIterator<f64> for Sorted {
    fn from_iter<I: IntoIterator<Item = f64>>(numbers: I) -> Self {
        let mut numbers = Vec::from_iter(numbers);
        numbers.sort_by(f64::total_cmp);
        Self(numbers)
    }
}

impl Sorted {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Interpolated between neighbours. A share outside 0 to 1 is clamped.
    pub fn quantile(&self, share: f64) -> f64 {
        let share = if share > 0.0 { share.min(1.0) } else { 0.0 };
        let place = share * (self.len() - 1) as f64;
        let (below, above) = (self.0[place.floor() as usize], self.0[place.ceil() as usize]);
        below + (above - below) * place.fract()
    }

    /// A 95% confidence interval of the median, whatever the distribution. Each of `n` samples is below the true median
    /// with probability 1/2, so the median's rank has a standard deviation of `sqrt(n) / 2`.
    pub fn median_bounds(&self) -> (f64, f64) {
        let count = self.len() as f64;
        let outside = ((count - 1.96 * count.sqrt()) / 2.0 - 1.0).max(0.0) as usize;
        (self.0[outside], self.0[self.len() - 1 - outside])
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn quantiles_are_interpolated() {
        let numbers: Sorted = [40.0, 10.0, 20.0, 30.0].into_iter().collect();
        let found = [0.5, 0.25, -1.0, 2.0, f64::NAN].map(|share| numbers.quantile(share));
        assert_eq!(found, [25.0, 17.5, 10.0, 40.0, 10.0]);
    }

    #[test]
    fn the_bounds_hold_the_median_of_a_skewed_distribution_nineteen_times_in_twenty() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        for count in [20, 500] {
            let holds = |_: &usize| {
                let numbers: Sorted = (0..count).map(|_| -rng.random::<f64>().ln()).collect();
                let (low, high) = numbers.median_bounds();
                (low..=high).contains(&std::f64::consts::LN_2)
            };
            let held = (0..2000).filter(holds).count();
            assert!((1880..1990).contains(&held), "{held} of 2000");
        }
    }
}
