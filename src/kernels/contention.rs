//! Telling from the waits for other threads that other processes have their cores.

use std::time::{Duration, Instant};

/// Longer than waking a thread takes, and no longer than a time slice.
const STALL: Duration = Duration::from_millis(1);

/// Stalls that add up to a tenth of this span are not chance.
const SPAN: Duration = Duration::from_millis(100);

/// How long the threads then stay fewer. Each new try of them all costs a few stalls.
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Contention {
    /// When the current span began, and its stalls.
    span: Option<(Instant, Duration)>,
    /// How often the threads have been halved, and until when.
    halved: Option<(u32, Instant)>,
}

impl Contention {
    pub const NONE: Self = Self { span: None, halved: None };

    /// How often to halve the number of threads.
    pub fn halvings(&self, now: Instant) -> u32 {
        self.halved.filter(|&(_, until)| now < until).map_or(0, |(count, _)| count)
    }

    pub fn note_wait(&mut self, wait: Duration, now: Instant) {
        if wait < STALL {
            return;
        }
        let current = self.span.filter(|&(start, _)| now < start + SPAN);
        let (start, stalled) = current.unwrap_or((now, Duration::ZERO));
        // One stall alone, however long, may be a page fault or the hypervisor.
        let stalled = stalled + wait.min(SPAN / 25);
        self.span = Some((start, stalled));
        if stalled >= SPAN / 10 {
            *self = Self { span: None, halved: Some((self.halvings(now) + 1, now + PAUSE)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stalls_in_close_succession_halve_the_threads_and_only_for_a_while() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let after = |wait, every: u64| {
            let mut contention = Contention::NONE;
            (0..8).for_each(|turn| contention.note_wait(wait, start + millis(turn * every)));
            [millis(7 * every), millis(7 * every) + PAUSE].map(|at| contention.halvings(start + at))
        };
        assert_eq!(after(millis(3), 10), [2, 0]);
        assert_eq!(after(millis(50), 200), [0, 0]);
        assert_eq!(after(Duration::from_micros(900), 1), [0, 0]);
    }
}
