use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use opweave_plugin::__private::dtype_to_abi;

use super::*;
use crate::tensor::memory::{HOST, Limit, Pool};

/// Another library, which lends out `data` and counts how often it gets it back.
struct Producer<T> {
    data: Vec<T>,
    dtype: DType,
    deleted: AtomicUsize,
}

impl<T> Producer<T> {
    fn new(dtype: DType, data: impl IntoIterator<Item = T>) -> Self {
        Self { data: data.into_iter().collect(), dtype, deleted: AtomicUsize::new(0) }
    }

    fn lend(
        &self,
        shape: &[i64],
        strides: Option<&[i64]>,
        change: impl FnOnce(&mut DLManagedTensorVersioned),
    ) -> Result<Tensor> {
        unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
            // SAFETY: the box and the counter of `lend`.
            unsafe { &*Box::from_raw(managed).manager_ctx.cast::<AtomicUsize>() }
                .fetch_add(1, SeqCst);
        }

        let mut managed = Box::new(DLManagedTensorVersioned {
            version: [1, 7],
            manager_ctx: ptr::from_ref(&self.deleted).cast_mut().cast(),
            deleter: Some(delete),
            flags: READ_ONLY,
            dl_tensor: abi::Tensor {
                data: self.data.as_ptr().cast_mut().cast(),
                device: HOST,
                ndim: shape.len() as i32,
                dtype: dtype_to_abi(self.dtype),
                shape: shape.as_ptr(),
                strides: strides.map_or(ptr::null(), <[i64]>::as_ptr),
                byte_offset: 0,
            },
        });
        change(&mut managed);
        // SAFETY: each test stays inside `data`, and drops its tensors before the producer.
        unsafe { Tensor::from_dlpack(Box::leak(managed).into()) }
    }

    fn take_deleted(&self) -> usize {
        self.deleted.swap(0, SeqCst)
    }
}

fn skip(bytes: u64) -> impl FnOnce(&mut DLManagedTensorVersioned) {
    move |managed| managed.dl_tensor.byte_offset = bytes
}

#[test]
fn contiguous_elements_are_shared_until_the_last_clone_goes() {
    let producer = Producer::new(DType::I32, 0..8);
    for strides in [None, Some(&[3, -99, 1][..])] {
        let tensor = producer.lend(&[2, 1, 3], strides, skip(8)).unwrap();
        assert!(ptr::eq(tensor.data::<i32>().unwrap(), &producer.data[2..]));
        assert!(!tensor.is_writable());
        let other = tensor.reshape(&[6]).unwrap();
        drop(tensor);
        assert_eq!(producer.take_deleted(), 0);
        drop(other);
        assert_eq!(producer.take_deleted(), 1);
    }
}

#[test]
fn strided_elements_are_copied_and_given_back_at_once() {
    fn check<T: crate::tensor::Element + From<u8>>() {
        let producer = Producer::new(T::DTYPE, (0..12).map(T::from));
        let check = |shape: &[i64], strides: &[i64], first: usize, expected: &[u8]| {
            let offset = skip((first * size_of::<T>()) as u64);
            let tensor = producer.lend(shape, Some(strides), offset).unwrap();
            assert_eq!(producer.take_deleted(), 1);
            let expected: Vec<_> = expected.iter().copied().map(T::from).collect();
            assert_eq!(tensor.data::<T>().unwrap(), expected);
        };
        check(&[3, 2], &[1, 3], 0, &[0, 3, 1, 4, 2, 5]);
        check(&[2, 1, 2], &[6, 0, 1], 1, &[1, 2, 7, 8]);
        check(&[3], &[-4], 11, &[11, 7, 3]);
        check(&[2, 2], &[0, 0], 5, &[5; 4]);
        check(&[2, 0], &[7, 7], 0, &[]);
    }

    check::<u8>();
    check::<i16>();
    check::<f32>();
    check::<f64>();
}

#[test]
fn misaligned_elements_are_copied() {
    let producer = Producer::new(DType::U16, [0x0201_u16, 0x0403, 0x0605]);
    assert_eq!(producer.lend(&[2], None, skip(1)).unwrap(), vec![0x0302_u16, 0x0504].into());
    assert_eq!(producer.lend(&[], None, skip(3)).unwrap(), Tensor::scalar(0x0504_u16));
}

#[test]
fn booleans_are_shared_only_if_they_are_valid() {
    let producer = Producer::new(DType::Bool, [1_u8, 0, 2]);
    let valid = producer.lend(&[2], None, skip(0)).unwrap();
    assert_eq!(valid.bytes().unwrap().as_ptr(), producer.data.as_ptr());
    assert_eq!(producer.lend(&[3], None, skip(0)).unwrap().bytes().unwrap(), [1, 0, 1]);
}

#[test]
fn strings_are_checked() {
    let text = u64::from_le_bytes(*b"abcdefgh");
    let producer = Producer::new(DType::String, [0, 2, 5, text]);
    let expected = Tensor::from_strings(&[2], &["ab", "cde"]).unwrap();
    assert_eq!(producer.lend(&[2], None, skip(0)).unwrap(), expected);
    let none = producer.lend(&[0], None, |managed| managed.dl_tensor.data = ptr::null_mut());
    assert_eq!(none.unwrap().strings().unwrap().len(), 0);
    assert!(producer.lend(&[2], Some(&[0]), skip(0)).unwrap_err().message().contains("contiguous"));
    for offsets in [[1, 2, 5], [0, 5, 2], [0, 2, u64::MAX]] {
        let error = Producer::new(DType::String, offsets).lend(&[2], None, skip(0)).unwrap_err();
        assert!(error.message().contains("never fall"), "{error}");
    }
}

#[test]
fn a_refused_tensor_is_given_back_with_the_reason() {
    let producer = Producer::new(DType::F32, [0.0_f32; 2]);
    let check = |shape: &[i64], change: fn(&mut DLManagedTensorVersioned), reason| {
        let error = producer.lend(shape, None, change).unwrap_err();
        assert!(error.message().contains(reason), "{error}");
        assert_eq!(producer.take_deleted(), 1);
    };
    check(&[2], |managed| managed.version = [2, 0], "version 2.0");
    check(&[2], |managed| managed.dl_tensor.device.kind = 10, "device type 10");
    let strided_on_gpu = |managed: &mut DLManagedTensorVersioned| {
        (managed.dl_tensor.device.kind, managed.dl_tensor.strides) = (abi::DEVICE_CUDA, &0);
    };
    check(&[2], strided_on_gpu, "make it contiguous");
    check(&[2], |managed| managed.dl_tensor.dtype.code = 5, "code 5");
    check(&[2], |managed| managed.dl_tensor.dtype.lanes = 4, "lanes 4");
    check(&[2], |managed| managed.dl_tensor.ndim = -1, "rank is -1");
    check(&[2], |managed| managed.dl_tensor.ndim = 33, "rank 33");
    check(&[2], |managed| managed.dl_tensor.shape = ptr::null(), "null shape");
    check(&[2], |managed| managed.dl_tensor.data = ptr::null_mut(), "is null");
    check(&[-2], |_| (), "negative");
    check(&[1 << 61], |_| (), "too large");
    check(&[1 << 40, 1 << 40], |_| (), "too many");
}

#[test]
fn an_export_is_writable_only_if_it_is_unshared_and_pooled() {
    let flags = |tensor: Tensor| {
        let address = tensor.address();
        let managed = tensor.into_dlpack().unwrap();
        let _owner = Imported(managed);
        // SAFETY: it lives as long as its owner, and has two strides.
        let (managed, strides) =
            unsafe { (managed.as_ref(), abi::slice(managed.as_ref().dl_tensor.strides, 2)) };
        assert_eq!((managed.dl_tensor.data.cast(), strides), (address, &[3, 1][..]));
        managed.flags
    };
    let pool = Pool::new(HOST, Limit::new(1 << 20), Box::new(Allocation::on_host));
    let pooled = Tensor::allocate(&pool, DType::U8, &[2, 3], 0).unwrap();
    assert_eq!(flags(pooled.clone()), READ_ONLY);
    assert!(pooled.released().into_dlpack().is_err());
    assert_eq!(flags(pooled), 0);
    assert_eq!(flags(Tensor::new(&[2, 3], vec![0_u8; 6]).unwrap()), READ_ONLY);
}
