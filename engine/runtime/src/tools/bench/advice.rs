//! Telling from a benchmark's counters whether a setting is the bottleneck.

use std::time::Duration;

/// A wait that takes less of the time is not worth a change.
const NOTABLE: f64 = 0.2;
/// With this share of the cores busy, more threads would only take turns.
const SATURATED: f64 = 0.85;

/// Each time is a sum over all runs of one phase.
#[derive(Default)]
pub(super) struct Evidence {
    pub(super) is_naive: bool,
    pub(super) in_runs: Duration,
    /// The part of that before they were admitted.
    pub(super) waited_for_room: Duration,
    pub(super) in_operators: Duration,
    /// Beside that, while the custom-op pool was at its cap.
    pub(super) waited_for_cap: Duration,
    pub(super) waited_for_limits: Duration,
    /// The share of the usable cores that the process kept busy.
    pub(super) load: f64,
}

impl Evidence {
    pub(super) fn advice(&self) -> Option<String> {
        if self.is_naive {
            return Some("naive mode overlaps nothing: set OPWEAVE_ENGINE_TYPE=threaded".into());
        }
        let for_thread = (self.waited_for_cap, self.waited_for_cap + self.in_operators);
        let for_limit = (self.waited_for_limits, self.waited_for_limits + self.in_operators);
        let waits = [
            (for_limit, "operators", "their limit", "CUSTOM_OP_LIMITS"),
            (for_thread, "operators", "a thread", "CUSTOM_OP_NUM_THREADS"),
            ((self.waited_for_room, self.in_runs), "runs", "room", "OPWEAVE_MAX_PENDING"),
        ];
        // Room comes last, since work that is held back also takes up the room.
        waits.into_iter().find_map(|((waited, whole), who, what, setting)| {
            let share = Some(waited.div_duration_f64(whole)).filter(|&share| share >= NOTABLE)?;
            let finding = format!("{who} waited {:.0}% of the time for {what}", share * 100.0);
            Some(match self.load < SATURATED {
                true => format!("{finding}: raise {setting}"),
                false => {
                    format!("{finding}, but the cores were busy: more {setting} will not help")
                }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For waits in hundredths of the time.
    fn advice(for_thread: u64, for_room: u64, load: f64) -> Option<String> {
        let [in_runs, waited_for_room, in_operators, waited_for_cap] =
            [100, for_room, 100 - for_thread, for_thread].map(Duration::from_secs);
        Evidence {
            in_runs,
            waited_for_room,
            in_operators,
            waited_for_cap,
            load,
            ..Evidence::default()
        }
        .advice()
    }

    #[test]
    fn a_long_wait_names_its_setting() {
        let threads = "operators waited 61% of the time for a thread: raise CUSTOM_OP_NUM_THREADS";
        assert_eq!(advice(61, 0, 0.1).unwrap(), threads);
        assert_eq!(advice(61, 90, 0.1).unwrap(), threads);
        let room = "runs waited 40% of the time for room: raise OPWEAVE_MAX_PENDING";
        assert_eq!(advice(5, 40, 0.1).unwrap(), room);
    }

    #[test]
    fn short_waits_and_busy_cores_call_for_no_change() {
        assert_eq!((advice(19, 19, 0.1), Evidence::default().advice()), (None, None));
        assert!(advice(61, 0, 0.95).unwrap().ends_with("CUSTOM_OP_NUM_THREADS will not help"));
    }
}
