//! Makes a short wait rare for as long as it does not pay.

const MOST_SKIPPED: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct Backoff {
    to_skip: u32,
    penalty: u32,
}

impl Backoff {
    /// Whether to wait this time. If so, [`Backoff::record`] should follow.
    pub(super) fn allows(&mut self) -> bool {
        let left = self.to_skip.checked_sub(1);
        self.to_skip = left.unwrap_or(0);
        left.is_none()
    }

    pub(super) fn record(&mut self, has_paid: bool) {
        self.penalty = match has_paid {
            true => 0,
            false => (2 * self.penalty).clamp(1, MOST_SKIPPED),
        };
        self.to_skip = self.penalty;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_in_vain_become_rare_until_one_pays() {
        let mut backoff = Backoff::default();
        let mut waits = |has_paid| {
            let mut count = 0;
            for _ in 0..10_000 {
                if backoff.allows() {
                    backoff.record(has_paid);
                    count += 1;
                }
            }
            count
        };
        assert!((1..50).contains(&waits(false)));
        assert!(waits(true) >= 10_000 - MOST_SKIPPED);
    }
}
