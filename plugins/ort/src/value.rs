//! `OrtValue`: a tensor that is borrowed, is an output, or belongs to the library.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use opweave_plugin::__private::abi;
use opweave_plugin::{DType, Error, Result, Strings, TensorRef, ensure};

use crate::memory::{Block, out_of_memory};
use crate::shape::{self, Shape, TENSOR, given, store};
use crate::status::Text;
use crate::table::Out;

pub(crate) struct Value<'a> {
    pub(crate) shape: Shape,
    pub(crate) elements: Elements<'a>,
}

pub(crate) enum Elements<'a> {
    /// With their memory, if the value owns that.
    Numbers(*mut c_void, #[expect(dead_code, reason = "it owns them")] Option<Block>),
    GivenStrings(Strings<'a>),
    /// Each has a lock, since threads may share the work.
    NewStrings(Vec<Mutex<Vec<u8>>>),
}

// SAFETY: it only hands the address of its numbers to the library.
unsafe impl Send for Value<'_> {}
// SAFETY: as above.
unsafe impl Sync for Value<'_> {}

#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// There must be `rank` sizes at `sizes`, for `'a`.
#[inline]
pub(crate) unsafe fn sizes<'a>(sizes: *const i64, rank: usize) -> Result<&'a [usize]> {
    // SAFETY: the caller's promise.
    let signed = unsafe { abi::slice(sizes, rank as u64) };
    ensure!(signed.iter().all(|&size| size >= 0), "it asks for the shape {signed:?}");
    // SAFETY: the two types agree on these values.
    Ok(unsafe { abi::slice(sizes.cast(), rank as u64) })
}

impl<'a> Value<'a> {
    #[inline]
    pub(crate) fn borrow(tensor: TensorRef<'a>) -> Result<Self> {
        let elements = match tensor.dtype() {
            DType::String => Elements::GivenStrings(tensor.strings()?),
            _ => Elements::Numbers(tensor.bytes()?.as_ptr().cast_mut().cast(), None),
        };
        Ok(Self { shape: Shape::new(tensor.dtype(), tensor.shape()), elements })
    }

    pub(crate) fn allocate(shape: Shape) -> Result<Self> {
        let too_large = || out_of_memory(format_args!("a tensor of shape {:?}", shape.sizes));
        let count = usize::try_from(shape.count()).map_err(|_| too_large())?;
        let elements = match shape.dtype.ok_or_else(|| Error::invalid("a tensor has no type"))? {
            DType::String => {
                let mut strings = Vec::new();
                strings.try_reserve_exact(count).map_err(|_| too_large())?;
                strings.resize_with(count, Mutex::default);
                Elements::NewStrings(strings)
            }
            dtype => {
                let block = Block::new(count.saturating_mul(dtype.size()))?;
                Elements::Numbers(block.0.as_ptr(), Some(block))
            }
        };
        Ok(Self { shape, elements })
    }

    pub(crate) fn copy(&self) -> Result<Value<'static>> {
        let copy = Value::allocate(self.shape.clone())?;
        match &copy.elements {
            Elements::NewStrings(strings) => (0..)
                .zip(strings)
                .try_for_each(|(at, string)| self.read(at, |bytes| lock(string).extend(bytes)))?,
            // SAFETY: both have this size.
            _ => unsafe { copy.data()?.copy_from_nonoverlapping(self.data()?, self.size()) },
        }
        Ok(copy)
    }

    #[inline]
    pub(crate) fn data(&self) -> Result<*mut c_void> {
        match self.elements {
            Elements::Numbers(data, _) => Ok(data),
            _ => Err(Error::unsupported("it asks for the `std::string` objects of a tensor")),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.count() as usize
    }

    fn size(&self) -> usize {
        self.len() * self.shape.dtype.map_or(0, DType::size)
    }

    fn read<T>(&self, index: usize, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        match &self.elements {
            Elements::GivenStrings(all) if index < all.len() => Ok(read(all.bytes(index))),
            _ => Ok(read(&self.string(index)?)),
        }
    }

    fn string(&self, index: usize) -> Result<MutexGuard<'_, Vec<u8>>> {
        let strings = if let Elements::NewStrings(all) = &self.elements { &all[..] } else { &[] };
        let Shape { dtype, sizes, .. } = &self.shape;
        strings.get(index).map(lock).ok_or_else(|| {
            let dtype = dtype.map_or("", DType::name);
            Error::invalid(format_args!("it asks for string {index} of {dtype} {sizes:?}"))
        })
    }

    fn string_bytes(&self) -> Result<usize> {
        (0..self.len()).map(|index| self.read(index, <[u8]>::len)).sum()
    }
}

type Handle<'a> = Option<&'a Value<'a>>;
type Any = *const c_void;

entries! {
    fn CreateTensorAsOrtValue(
        _allocator: Any, dims: *const i64, rank: usize, number: i32, out: Out<Box<Value<'static>>>,
    ) {
        // SAFETY: the API.
        let shape = Shape::new(DType::F32, unsafe { sizes(dims, rank)? });
        out.write(Box::new(Value::allocate(Shape { dtype: shape::dtype(number)?, ..shape })?));
    }

    fn CreateTensorWithDataAsOrtValue(
        _info: Any, data: *mut c_void, bytes: usize, dims: *const i64, rank: usize, number: i32,
        out: Out<Box<Value<'static>>>,
    ) {
        let dtype = shape::dtype(number)?.filter(|&dtype| dtype != DType::String);
        let dtype = dtype.ok_or_else(|| Error::unsupported("it lends memory that holds no numbers"))?;
        // SAFETY: the API.
        let shape = Shape::new(dtype, unsafe { sizes(dims, rank)? });
        ensure!(shape.count() as usize <= bytes / dtype.size(), "it lends too little memory");
        out.write(Box::new(Value { shape, elements: Elements::Numbers(data, None) }));
    }

    fn HasValue(value: Handle, out: Out<i32>) {
        out.write(value.is_some().into());
    }

    fn IsTensor(value: Handle, out: Out<i32>) {
        out.write(value.is_some().into());
    }

    fn GetValueType(value: Handle, out: Out<i32>) {
        out.write(value.map_or(0, |_| TENSOR));
    }

    fn GetTensorData(value: Handle, out: Out<*mut c_void>) {
        out.write(given(value)?.data()?);
    }

    fn GetTensorMutableData(value: Handle, out: Out<*mut c_void>) {
        out.write(given(value)?.data()?);
    }

    fn TensorAt(value: Handle, place: *const i64, rank: usize, out: Out<*mut c_void>) {
        // SAFETY: the API.
        let (value, place) = (given(value)?, unsafe { abi::slice(place, rank as u64) });
        let (Shape { sizes, dtype, .. }, pairs) = (&value.shape, place.iter().zip(&value.shape.sizes));
        let fits = rank == sizes.len() && pairs.clone().all(|(at, &size)| (0..size).contains(at));
        ensure!(fits, "it asks for element {place:?} of the shape {sizes:?}");
        let index = pairs.fold(0, |index, (at, size)| index * size + at) as usize;
        out.write(value.data()?.wrapping_byte_add(index * dtype.map_or(0, DType::size)));
    }

    fn GetTensorSizeInBytes(value: Handle, out: Out<usize>) {
        out.write(given(value)?.size());
    }

    fn GetTensorTypeAndShape(value: Handle, out: Out<Box<Shape>>) {
        out.write(Box::new(given(value)?.shape.clone()));
    }

    fn GetTypeInfo(value: Handle, out: Out<Box<Shape>>) {
        out.write(Box::new(given(value)?.shape.clone()));
    }

    fn GetTensorElementTypeAndShapeDataReference(
        value: Handle, number: Out<i32>, sizes: Out<*const i64>, rank: Out<usize>,
    ) {
        let shape = &given(value)?.shape;
        number.write(shape::number(shape.dtype));
        sizes.write(shape.sizes.as_ptr());
        rank.write(shape.sizes.len());
    }

    fn GetStringTensorDataLength(value: Handle, out: Out<usize>) {
        out.write(given(value)?.string_bytes()?);
    }

    fn GetStringTensorContent(
        value: Handle, to: *mut u8, room: usize, offsets: *mut usize, count: usize,
    ) {
        let (value, mut end) = (given(value)?, 0);
        ensure!(count == value.len() && room >= value.string_bytes()?, "its buffer is too small");
        for index in 0..count {
            // SAFETY: by the API there is this much room.
            value.read(index, |bytes| unsafe {
                offsets.add(index).write(end);
                store(bytes.iter().copied(), to.wrapping_add(end), room.saturating_sub(end));
                end += bytes.len();
            })?;
        }
    }

    fn GetStringTensorElementLength(value: Handle, index: usize, out: Out<usize>) {
        out.write(given(value)?.read(index, <[u8]>::len)?);
    }

    fn GetStringTensorElement(value: Handle, room: usize, index: usize, to: *mut u8) {
        ensure!(given(value)?.read(index, <[u8]>::len)? <= room, "its buffer is too small");
        // SAFETY: the API.
        given(value)?.read(index, |bytes| unsafe { store(bytes.iter().copied(), to, room) })?;
    }

    fn FillStringTensor(value: Handle, strings: *const Text, count: usize) {
        // SAFETY: the API.
        let (value, strings) = (given(value)?, unsafe { abi::slice(strings, count as u64) });
        ensure!(count == value.len(), "it gives {count} strings for a tensor of {}", value.len());
        for (index, string) in strings.iter().enumerate() {
            *value.string(index)? = string.bytes().into();
        }
    }

    fn FillStringTensorElement(value: Handle, string: Text, index: usize) {
        *given(value)?.string(index)? = string.bytes().into();
    }

    fn GetResizedStringTensorElementBuffer(
        value: Handle, index: usize, len: usize, out: Out<*mut u8>,
    ) {
        let mut string = given(value)?.string(index)?;
        // With room for a terminator, as `std::string` has.
        let reserved = string.try_reserve_exact(len.saturating_add(1));
        reserved.map_err(|_| out_of_memory(format_args!("a string of {len} bytes")))?;
        string.resize(len, 0);
        out.write(string.as_mut_ptr());
    }

    plain:
    fn ReleaseValue(_value: Option<Box<Value<'static>>>) {}
}
