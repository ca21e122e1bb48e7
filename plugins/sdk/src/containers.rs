//! Sequences, maps and optional values.

use opweave_abi as abi;

use crate::boundary::{Host, text};
use crate::{Call, DType, Error, Result, Value, ensure};

impl Call<'_> {
    /// A sequence of tensors of one type, or of maps. Nothing is copied.
    ///
    /// ```
    /// # use opweave_plugin::{Call, Result};
    /// /// Reverses a sequence. Its ports list the type `DType::Sequence`.
    /// fn reverse(call: &Call) -> Result<()> {
    ///     let (sequence, len) = (call.value(0)?, call.input(0)?.len());
    ///     let items: Result<Vec<_>> = (0..len).rev().map(|at| sequence.item(at)).collect();
    ///     call.set_output(0, &call.sequence(&items?)?)
    /// }
    /// ```
    pub fn sequence(&self, items: &[Value<'_>]) -> Result<Value<'_>> {
        self.container(DType::Sequence, items)
    }

    /// A map, from a vector of `i64` or string keys and a vector of as many values. With a
    /// matrix of values it is a sequence of such maps, one for each row, which costs nothing for each.
    pub fn map(&self, keys: &Value<'_>, values: &Value<'_>) -> Result<Value<'_>> {
        self.container(DType::Map, [keys, values])
    }

    /// The optional value that is not there.
    pub fn none(&self) -> Result<Value<'_>> {
        self.container(DType::None, [])
    }

    /// The sequence that is an input, followed by `item`. This takes constant time unless something
    /// else refers to that input, as a [`value`](Self::value) of it does.
    pub fn append(&self, input: usize, item: &Value<'_>) -> Result<Value<'_>> {
        let (append, item) = (table(self.host)?.append, item.id_in(self)?);
        // SAFETY: a live handle.
        self.make_value(|id| unsafe { append(self.raw, input as u64, item, id) })
    }

    fn container<'v>(
        &self,
        dtype: DType,
        parts: impl IntoIterator<Item = &'v Value<'v>>,
    ) -> Result<Value<'_>> {
        let parts = parts.into_iter().map(|part| part.id_in(self)).collect::<Result<Vec<_>>>()?;
        let (make, count) = (table(self.host)?.make, parts.len() as u64);
        // SAFETY: a live handle.
        self.make_value(|id| unsafe { make(self.raw, dtype.to_abi(), parts.as_ptr(), count, id) })
    }
}

impl<'c> Value<'c> {
    /// An item of a sequence.
    pub fn item(&self, index: usize) -> Result<Value<'c>> {
        self.part(DType::Sequence, index)
    }

    /// The keys and the values of a map, as two vectors.
    pub fn entries(&self) -> Result<(Value<'c>, Value<'c>)> {
        Ok((self.part(DType::Map, 0)?, self.part(DType::Map, 1)?))
    }

    fn part(&self, expected: DType, index: usize) -> Result<Value<'c>> {
        let (call, dtype) = (self.call, self.tensor()?.dtype());
        ensure!(dtype == expected, "expected a {expected}, not {dtype}");
        let part = table(call.host)?.part;
        // SAFETY: a live handle.
        call.make_value(|id| unsafe { part(call.raw, self.id, index as u64, id) })
    }
}

fn table(host: Host) -> Result<&'static abi::Containers> {
    let name = text(abi::CONTAINERS_EXTENSION);
    // SAFETY: the extension of this name is null or such a table, which is never freed.
    let table = unsafe { (host.extension)(host.link, name).cast::<abi::Containers>().as_ref() };
    table.ok_or_else(|| Error::unsupported("this host has no sequences, maps or optional values"))
}
