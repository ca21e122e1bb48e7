//! What has been prepared for calls that no plan holds: nested ones, and those of `Engine::call`.
//!
//! The least recently used entry makes way, so calls that never repeat keep little. The cache
//! remembers the hashes of what it has dropped, and grows when one comes back, so calls that do
//! repeat are all kept, however many they are. It shrinks again when they stop.
//!
//! No plugin's code runs under the lock: what is not kept is dropped after it.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::host::NodeSpec;
use crate::base::{Device, Reaper, Result, Shrink};
use crate::tensor::{DType, Tensor};

/// How many entries are kept even if they are idle.
const LEAST_CAPACITY: usize = 64;
/// How many hashes of dropped entries are remembered.
const MOST_REMEMBERED: usize = 1 << 16;

/// What a kernel is made for. It is not told the inputs' sizes, so that it serves them all.
pub(crate) struct CallKey {
    pub(crate) spec: NodeSpec,
    /// Each input's type and rank.
    pub(crate) inputs: SmallVec<[Option<(DType, usize)>; 3]>,
    pub(crate) device: Device,
}

impl CallKey {
    pub(crate) fn new(spec: NodeSpec, inputs: &[Option<Tensor>], device: Device) -> Self {
        let describe = |input: &Tensor| (input.dtype(), input.shape().len());
        Self { spec, inputs: inputs.iter().map(|it| it.as_ref().map(describe)).collect(), device }
    }

    fn hash(&self) -> u64 {
        let (Self { spec, inputs, device }, mut hasher) = (self, DefaultHasher::new());
        (Arc::as_ptr(&spec.operator), spec.name.as_str(), spec.opset).hash(&mut hasher);
        (spec.num_outputs, &inputs[..], device).hash(&mut hasher);
        for (position, attr) in spec.attrs.iter().enumerate() {
            if let Some(attr) = attr {
                hasher.write_u8(position as u8);
                attr.hash(&mut hasher);
            }
        }
        hasher.finish()
    }

    fn is_same(&self, other: &Self) -> bool {
        self.spec.computes_as(&other.spec)
            && self.spec.name.as_str() == other.spec.name.as_str()
            && (&self.inputs, self.device) == (&other.inputs, other.device)
    }
}

pub(crate) struct CallCache<V> {
    state: Mutex<State<V>>,
    reaper: Reaper,
}

struct State<V> {
    /// By hash. Of two keys that share one, the later stays.
    entries: HashMap<u64, Entry<V>>,
    dropped: HashSet<u64>,
    capacity: usize,
    least_capacity: usize,
    /// Counts the uses. The second is its value at the last [`Shrink::shrink`].
    clock: u64,
    shrunk_at: u64,
    clearings: u64,
    is_watched: bool,
}

struct Entry<V> {
    key: CallKey,
    value: V,
    used_at: u64,
}

impl<V: Clone + Send + 'static> CallCache<V> {
    pub(crate) fn new(reaper: Reaper) -> Arc<Self> {
        let (entries, dropped, clock, shrunk_at, clearings, is_watched) = Default::default();
        let (capacity, least_capacity) = (LEAST_CAPACITY, LEAST_CAPACITY);
        let state = State {
            entries,
            dropped,
            capacity,
            least_capacity,
            clock,
            shrunk_at,
            clearings,
            is_watched,
        };
        Arc::new(Self { state: Mutex::new(state), reaper })
    }

    /// Makes room for this many more entries for good.
    pub(crate) fn reserve(&self, more: usize) {
        let mut state = self.state.lock();
        state.capacity += more;
        state.least_capacity += more;
    }

    pub(crate) fn get_or_make(
        self: &Arc<Self>,
        key: CallKey,
        make: impl FnOnce(&CallKey) -> Result<V>,
    ) -> Result<V> {
        let hash = key.hash();
        let mut state = self.state.lock();
        if let Some(found) = state.find(hash, &key) {
            return Ok(found);
        }
        let clearings = state.clearings;
        drop(state);
        let value = make(&key)?;
        let mut state = self.state.lock();
        if let Some(made_meanwhile) = state.find(hash, &key) {
            drop(state);
            return Ok(made_meanwhile);
        }
        if state.clearings != clearings {
            drop(state);
            return Ok(value); // it may hold what the clearing was to let go of
        }
        let entry = Entry { key, value: value.clone(), used_at: state.clock };
        let unkept = state.insert(hash, entry);
        let has_grown = state.capacity > state.least_capacity;
        let needs_watching = has_grown && !mem::replace(&mut state.is_watched, true);
        drop(state);
        drop(unkept);
        if needs_watching {
            self.reaper.watch(Arc::downgrade(self) as _);
        }
        Ok(value)
    }

    pub(crate) fn clear(&self) {
        let mut state = self.state.lock();
        state.clearings += 1;
        let entries = mem::take(&mut state.entries);
        drop(state);
        drop(entries);
    }
}

impl<V: Clone> State<V> {
    fn find(&mut self, hash: u64, key: &CallKey) -> Option<V> {
        self.clock += 1;
        let entry = self.entries.get_mut(&hash).filter(|entry| entry.key.is_same(key))?;
        entry.used_at = self.clock;
        Some(entry.value.clone())
    }

    /// Returns the entry that has made way.
    fn insert(&mut self, hash: u64, entry: Entry<V>) -> Option<Entry<V>> {
        self.capacity += usize::from(self.dropped.remove(&hash));
        let replaced = self.entries.insert(hash, entry);
        if replaced.is_some() || self.entries.len() <= self.capacity {
            return replaced;
        }
        let (&oldest, _) = self.entries.iter().min_by_key(|(_, entry)| entry.used_at)?;
        if self.dropped.len() == MOST_REMEMBERED {
            self.dropped.clear();
        }
        self.dropped.insert(oldest);
        self.entries.remove(&oldest)
    }
}

impl<V: Send> Shrink for CallCache<V> {
    fn shrink(&self) -> bool {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let since = mem::replace(&mut state.shrunk_at, state.clock);
        let excess = state.entries.len().saturating_sub(state.least_capacity);
        let idle = state.entries.extract_if(|_, entry| entry.used_at <= since);
        let idle: Vec<_> = idle.take(excess).collect();
        state.capacity = state.entries.len().max(state.least_capacity);
        state.is_watched = state.capacity > state.least_capacity;
        let is_watched = state.is_watched;
        drop(guard);
        drop(idle);
        is_watched
    }
}
