//! Tensors: immutable, cheap to clone, and in row-major order.

mod axis;
mod container;
mod dlpack;
mod fill;
pub(crate) mod memory;
mod named;
mod size;
pub(crate) mod span;

use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};
use std::{fmt, slice};

use opweave_abi as abi;
use opweave_plugin::__private::dtype_to_abi;
pub use opweave_plugin::{DType, Element, bf16, f16};
use smallvec::SmallVec;

pub(crate) use self::axis::Stack;
pub use self::dlpack::DLManagedTensorVersioned;
pub use self::named::Tensors;
#[cfg(feature = "onnx")]
pub(crate) use self::size::check_bytes;
use self::size::check_count;
pub(crate) use self::size::{byte_size, check_offsets, check_rank, count};
pub(crate) use self::span::Span;
use crate::base::{Error, Result, ensure};
use crate::tensor::memory::{Allocation, HOST, Pool, Storage};

/// An array of any rank up to 32, or a [sequence](Self::sequence), a [map](Self::map) or
/// [none](Self::none). Clones share the elements.
///
/// Two tensors are equal if they have the same type, shape and bits. One on a GPU equals only its clones.
///
/// ```
/// use opweave::{DType, Tensor};
///
/// let matrix = Tensor::new(&[2, 3], vec![1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// assert_eq!((matrix.dtype(), matrix.shape()), (DType::F32, &[2, 3][..]));
/// assert_eq!(matrix.reshape(&[6])?.data::<f32>()?[4], 5.0);
/// assert!(matrix.data::<i64>().is_err());
///
/// let words = Tensor::from_strings(&[2], &["warp", "weft"])?;
/// assert!(words.strings()?.eq([b"warp", b"weft"]));
/// # Ok::<(), opweave::Error>(())
/// ```
pub struct Tensor {
    /// From `offset` on, it holds what the ABI says for this type and shape.
    storage: Arc<Storage>,
    offset: usize,
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
}

/// Unshared storage on its way from one call's input to a later call's output. For a small tensor,
/// going through the pool would cost as much as the rest of the call.
pub(crate) struct Spare(Arc<Storage>);

/// See [`Tensor::identity`].
pub(crate) struct Identity {
    place: (usize, usize, DType, Vec<usize>),
    /// Keeps other storage from getting the same address.
    _reserved: Weak<Storage>,
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.place == other.place
    }
}

impl Eq for Identity {}

impl Hash for Identity {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.place.hash(hasher);
    }
}

/// The owner of a host tensor's elements, and a copy of them on a GPU.
struct Twins {
    _on_host: Tensor,
    on_gpu: Tensor,
}

impl Tensor {
    /// Takes over `elements`, which must fill `shape`.
    pub fn new<T: Element>(shape: &[usize], mut elements: Vec<T>) -> Result<Self> {
        check_count(shape, elements.len())?;
        let address = NonNull::new(elements.as_mut_ptr()).unwrap_or(NonNull::dangling()).cast();
        let allocation = Allocation::new(address, elements);
        Ok(Self::over(Storage::foreign(allocation), T::DTYPE, shape))
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new(&[], vec![value]).expect("one element fills rank 0")
    }

    /// Copies `strings`, which must fill `shape`.
    pub fn from_strings(shape: &[usize], strings: &[impl AsRef<[u8]>]) -> Result<Self> {
        check_count(shape, strings.len())?;
        let strings: Vec<&[u8]> = strings.iter().map(AsRef::as_ref).collect();
        Self::from_strings_in(shape, strings.iter().copied(), outside_pools)
    }

    /// Copies little-endian elements of any type but strings. Any byte but 0 is a true `bool`, and of
    /// an element of under 8 bits only the low bits of its byte count.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        Self::from_bytes_in(dtype, shape, bytes, outside_pools)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements, if they have type `T`.
    pub fn data<T: Element>(&self) -> Result<&[T]> {
        self.expect(T::DTYPE)?;
        // SAFETY: the storage holds this many valid and aligned elements.
        Ok(unsafe { slice::from_raw_parts(self.address().cast(), self.len()) })
    }

    /// The little-endian bytes of the elements, unless they are strings.
    pub fn bytes(&self) -> Result<&[u8]> {
        ensure!(self.dtype != DType::String, "a tensor of strings has no plain bytes");
        self.raw()
    }

    /// The elements, if they are strings.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &[u8]> + Clone> {
        let offsets = self.string_offsets()?;
        let bytes = &self.raw()?[size_of_val(offsets)..];
        Ok(offsets.windows(2).map(move |pair| &bytes[pair[0]..pair[1]]))
    }

    /// The same elements in another shape, without copying.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        check_count(shape, self.len())?;
        self.view(0, shape)
    }

    /// A tensor of plain elements in new memory of any kind, for a GPU to fill.
    #[inline]
    pub(crate) fn allocate_in(
        dtype: DType,
        shape: &[usize],
        memory: impl FnOnce(usize) -> Result<Storage>,
    ) -> Result<Self> {
        Ok(Self::over(memory(byte_size(dtype, shape, 0)?)?, dtype, shape))
    }

    /// The same host tensor, which now carries `on_gpu`, a copy of itself.
    pub(crate) fn with_twin(self, on_gpu: Self) -> Self {
        let address = NonNull::new(self.address()).unwrap_or(NonNull::dangling());
        let twins = Allocation::new(address, Twins { _on_host: self.clone(), on_gpu });
        Self::over(Storage::foreign(twins), self.dtype, &self.shape)
    }

    /// The copy on a GPU that it carries.
    pub(crate) fn twin(&self) -> Option<Self> {
        let Twins { on_gpu, .. } = self.storage.allocation()?.owner.downcast_ref()?;
        Some(Self {
            storage: on_gpu.storage.clone(),
            offset: on_gpu.offset + self.offset,
            ..self.clone()
        })
    }

    #[inline]
    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    /// What tells it and its clones from every other tensor, without keeping its elements alive.
    pub(crate) fn identity(&self) -> Identity {
        let place =
            (Arc::as_ptr(&self.storage).addr(), self.offset, self.dtype, self.shape.to_vec());
        Identity { place, _reserved: Arc::downgrade(&self.storage) }
    }

    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
            && (self.offset, self.dtype, &self.shape) == (other.offset, other.dtype, &other.shape)
    }

    /// A tensor in the pool's memory, for a kernel to fill. Until then, strings and booleans
    /// must not be read.
    #[inline(always)]
    pub(crate) fn allocate(
        pool: &Arc<Pool>,
        dtype: DType,
        shape: &[usize],
        string_bytes: usize,
    ) -> Result<Self> {
        let storage = Arc::new(pool.storage(byte_size(dtype, shape, string_bytes)?)?);
        Ok(Self { storage, offset: 0, dtype, shape: short_copy(shape) })
    }

    /// The same, in `spare` if that is just what the pool would give. The result makes the tensor,
    /// so that it can be written straight into its place.
    #[inline(always)]
    pub(crate) fn allocate_or_reuse(
        pool: &Arc<Pool>,
        spare: &mut Option<Spare>,
        dtype: DType,
        shape: &[usize],
        string_bytes: usize,
    ) -> Result<impl FnOnce() -> Self> {
        let bytes = byte_size(dtype, shape, string_bytes)?;
        let storage = match spare.take_if(|Spare(storage)| storage.is_as_from(pool, bytes)) {
            Some(Spare(storage)) => storage,
            None => Arc::new(pool.storage(bytes)?),
        };
        Ok(move || Self { storage, offset: 0, dtype, shape: short_copy(shape) })
    }

    /// Drops the tensor, but keeps its storage if that is small and would go back to the pool.
    #[inline(always)]
    pub(crate) fn into_spare(self) -> Option<Spare> {
        (self.is_writable() && self.storage.is_small()).then(|| Spare(self.storage))
    }

    /// Its memory, if that is from no pool and nothing else refers to it.
    pub(crate) fn into_allocation(self) -> Option<memory::Allocation> {
        Arc::into_inner(self.storage)?.into_foreign()
    }

    /// Consecutive elements from `first` on, in another shape.
    pub(crate) fn view(&self, first: usize, shape: &[usize]) -> Result<Self> {
        let (count, len) = (count(shape)?, self.len());
        let whole = (self.dtype != DType::String || count == len) && !self.dtype.is_container();
        ensure!(
            whole && first <= len && count <= len - first,
            "a view of shape {shape:?} from element {first} does not fit {self}"
        );
        let offset = self.offset + first * self.dtype.size();
        Ok(Self { storage: self.storage.clone(), offset, dtype: self.dtype, shape: shape.into() })
    }

    /// The type and shape without the elements.
    pub(crate) fn released(&self) -> Self {
        Self::over(Storage::released(), self.dtype, &self.shape)
    }

    /// Whether a kernel may change it in place, provided that nobody clones `self` meanwhile.
    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        let is_unshared = Arc::strong_count(&self.storage) == 1;
        fence(Ordering::Acquire); // after all that earlier holders did before they let go
        is_unshared && self.is_pooled()
    }

    pub(crate) fn is_pooled(&self) -> bool {
        self.storage.is_pooled()
    }

    #[inline]
    pub(crate) fn is_on_host(&self) -> bool {
        self.storage.device == HOST
    }

    /// The first element on any device, or null if the elements were released.
    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        self.storage.address().wrapping_add(self.offset)
    }

    /// The ABI's description, which points into `self`.
    #[inline(always)]
    pub(crate) fn to_abi(&self) -> abi::Tensor {
        abi::Tensor {
            data: self.address().cast(),
            device: self.storage.device,
            ndim: self.shape.len() as i32,
            dtype: dtype_to_abi(self.dtype),
            shape: self.shape.as_ptr().cast(),
            strides: ptr::null(),
            byte_offset: 0,
        }
    }

    /// All bytes in host memory; for strings, the offsets and then the text.
    pub(crate) fn raw(&self) -> Result<&[u8]> {
        self.expect(self.dtype)?;
        let size = byte_size(self.dtype, &self.shape, self.string_bytes()?)?;
        // SAFETY: the storage holds this many initialised bytes.
        Ok(unsafe { slice::from_raw_parts(self.address(), size) })
    }

    /// The size of tensors in host memory, of which clones count once.
    pub(crate) fn distinct_bytes<'t>(tensors: impl Iterator<Item = &'t Self>) -> usize {
        let distinct: HashSet<_> = tensors.flat_map(Self::raw).map(ptr::from_ref).collect();
        distinct.into_iter().map(|bytes| bytes.len()).sum()
    }

    /// The total length of the strings; 0 for other types.
    pub(crate) fn string_bytes(&self) -> Result<usize> {
        Ok(if self.dtype == DType::String { self.string_offsets()?[self.len()] } else { 0 })
    }

    pub(crate) fn string_offsets(&self) -> Result<&[usize]> {
        self.expect(DType::String)?;
        // SAFETY: the storage starts with one more 64-bit offset than there are strings.
        Ok(unsafe { slice::from_raw_parts(self.address().cast(), self.len() + 1) })
    }

    #[inline(always)]
    pub(crate) fn over(storage: Storage, dtype: DType, shape: &[usize]) -> Self {
        Self { storage: Arc::new(storage), offset: 0, dtype, shape: short_copy(shape) }
    }

    fn expect(&self, dtype: DType) -> Result<()> {
        ensure!(self.dtype == dtype, "the tensor holds {}, not {dtype}", self.dtype);
        if !self.is_on_host() {
            return Err(Error::misuse(
                "the tensor's elements are not in host memory, but on a GPU: copy it to the CPU first",
            ));
        }
        if self.storage.address().is_null() {
            return Err(Error::misuse("the tensor's elements are not in host memory"));
        }
        Ok(())
    }
}

/// By hand, since the shape's own `clone` goes element by element.
impl Clone for Tensor {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self { storage: self.storage.clone(), shape: short_copy(&self.shape), ..*self }
    }
}

/// Copies a shape, without a call of `memcpy` for the usual ranks.
#[inline]
fn short_copy(shape: &[usize]) -> SmallVec<[usize; 4]> {
    let size = |axis: usize| shape.get(axis).copied().unwrap_or(0);
    match shape.len() {
        rank @ ..=4 => SmallVec::from_buf_and_len(std::array::from_fn(size), rank),
        _ => SmallVec::from_slice(shape),
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    /// A tensor of rank 1.
    fn from(elements: Vec<T>) -> Self {
        Self::new(&[elements.len()], elements).expect("a vector fills its own length")
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && match self.dtype.is_container() {
                true => self.all_parts() == other.all_parts(),
                false if !self.is_on_host() || !other.is_on_host() => self.is_clone_of(other),
                false => self.raw().ok() == other.raw().ok(),
            }
    }
}

/// The type and shape, such as `f32 [2, 3]`.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({self})")
    }
}

pub(crate) fn outside_pools(bytes: usize) -> Result<Storage> {
    Allocation::on_heap(bytes).map(Storage::foreign)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_keep_their_bytes() {
        let strings: [&[u8]; 4] = [b"ab", b"", b"\xff\0", b"c"];
        let tensor = Tensor::from_strings(&[2, 2], &strings).unwrap();
        assert!(tensor.reshape(&[4]).unwrap().strings().unwrap().eq(strings));
        assert!(tensor.view(1, &[2]).is_err());
    }

    #[test]
    fn views_stay_inside_their_base() {
        let tensor = Tensor::from(vec![1, 2, 3, 4]);
        assert_eq!(tensor.view(1, &[1, 2]).unwrap().data::<i32>().unwrap(), [2, 3]);
        assert!(tensor.view(4, &[0]).unwrap().is_empty());
        assert!(tensor.view(3, &[2]).is_err());
    }

    #[test]
    fn wrong_sizes_and_types_are_named() {
        let message = |result: Result<Tensor>| result.unwrap_err().to_string();
        assert_eq!(message(Tensor::new(&[3], vec![1_u8])), "the shape [3] takes 3 elements, not 1");
        assert!(message(Tensor::new::<u8>(&[0, 1 << 40, 1 << 40], vec![])).contains("too many"));
        assert!(message(Tensor::new(&[1; 33], vec![1_u8])).contains("rank 33"));
        let error = Tensor::scalar(1_i64).data::<f32>().unwrap_err();
        assert_eq!(error.message(), "the tensor holds i64, not f32");
    }

    #[test]
    fn any_nonzero_byte_is_true() {
        let tensor = Tensor::from_bytes(DType::Bool, &[2], &[0, 7]).unwrap();
        assert_eq!(tensor.bytes().unwrap(), [0, 1]);
    }
}
