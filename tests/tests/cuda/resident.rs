//! Inputs and outputs that stay on the device.

use std::ptr::{self, NonNull};

use opweave::{DLManagedTensorVersioned, DType, Device, Engine, Graph, Node, Tensor, Tensors};
use opweave_tests::models::transformers::{cache_names, decoder, merged_decoder, step};

use crate::operators::{slow_graph, slow_side, square};
use crate::spy::Spy;
use crate::{
    GPU, alone, assert_close, driver, everywhere, keeping, predictor_on, single, threaded, x,
};

fn negation() -> Graph {
    single("Neg", |node| node)
}

fn on_gpu(engine: &Engine, values: &[f32]) -> Tensor {
    let graph = single("Identity", |node| node);
    keeping(engine, graph, &["y"]).unwrap().run(x(values)).unwrap()["y"].clone()
}

#[test]
fn a_decoders_cache_never_leaves_the_device() {
    alone(|| {
        threaded(|engine| {
            let (dtype, spy) = (DType::F16, Spy::new());
            let on_cpu = predictor_on(Device::Cpu, engine, decoder(dtype)).unwrap();
            for (graph, is_merged) in [(decoder(dtype), false), (merged_decoder(dtype), true)] {
                let predictor = keeping(engine, graph, &["present.*"]).unwrap();
                // From the third on, each step's shapes have been recorded.
                for first in 0..4 {
                    let [mut found, mut expected]: [Option<Tensors>; 2] = Default::default();
                    for tokens in [&[first, 7, 2][..], &[first + 1], &[8]] {
                        let mut inputs = step(dtype, tokens, found.as_ref());
                        inputs.extend(
                            is_merged.then(|| ("has_cache".into(), vec![found.is_some()].into())),
                        );
                        spy.take();
                        let outputs = found.insert(predictor.run(inputs).unwrap());
                        // The merged one's logits leave the branch on the device too.
                        assert_eq!(spy.count("cuMemcpyDtoHAsync_v2"), 1);
                        assert_eq!(spy.count("cuGraphLaunch"), usize::from(first >= 2));
                        let on_cpu = on_cpu.run(step(dtype, tokens, expected.as_ref())).unwrap();
                        for (name, tensor) in expected.insert(on_cpu).iter() {
                            assert_eq!(outputs[name].device() == GPU, name != "logits");
                            assert_close(&outputs[name], tensor, 0.04);
                        }
                        assert_eq!(outputs.iter().count(), 1 + cache_names().count());
                    }
                }
            }
        });
    });
}

#[test]
fn a_tensor_on_the_gpu_serves_any_predictor_and_outlives_its_engine() {
    everywhere(|engine| {
        let second = Engine::new(engine.config().clone()).unwrap();
        let tensor = on_gpu(&second, &[1.0, 2.0]);
        assert!(
            tensor.device() == GPU && tensor.data::<f32>().is_err() && tensor == tensor.clone()
        );
        assert_ne!(tensor, on_gpu(&second, &[1.0, 3.0]));
        let last = Device::Cuda(driver::devices() as u16 - 1);
        for (engine, device) in
            [(&second, GPU), (engine, GPU), (engine, Device::Cpu), (&second, last)]
        {
            // The input is also an output, which is wanted on the host.
            for graph in [negation(), negation().output("x", "x")] {
                let outputs = predictor_on(device, engine, graph)
                    .unwrap()
                    .run([("x", tensor.clone())])
                    .unwrap();
                assert_eq!(outputs["y"], vec![-1_f32, -2.0].into());
                assert!(outputs.iter().all(|(_, output)| output.device() == Device::Cpu));
            }
        }
        drop(second);
        assert_eq!(tensor.to_cpu().unwrap(), vec![1_f32, 2.0].into());
    });
}

#[test]
fn outputs_that_cannot_stay_are_named() {
    threaded(|engine| {
        let error = keeping(engine, negation(), &["z*"]).unwrap_err();
        let expected = "`device_outputs` names `z*`, but the graph's outputs are `y`; a final `*` stands for any ending";
        assert_eq!(error.message(), expected);
        let error = keeping(engine, single("Cast", |it| it.attr("to", 8)), &["*"]).unwrap_err();
        assert_eq!(error.message(), "output `y` is string, which cannot be on a GPU");
    });
}

#[test]
fn another_library_reads_an_output_on_its_own_stream_and_gives_it_back_early() {
    threaded(|engine| {
        let graph = || slow_graph().node(Node::new("y", "Neg").inputs(["slow"])).output("y", "y");
        let (predictor, plain) =
            (keeping(engine, graph(), &["y"]).unwrap(), engine.predictor(graph()).unwrap());
        let (mut stream, mut theirs, len) = (ptr::null_mut(), 0, slow_side().pow(2));
        driver::enter(0);
        assert_eq!(
            [driver::cuStreamCreate(&mut stream, 1), driver::cuMemAlloc_v2(&mut theirs, 4 * len)],
            [0; 2]
        );
        for seed in 0..6 {
            let output = predictor.run(square(seed)).unwrap()["y"].clone();
            let mut found = vec![0_f32; len];
            // SAFETY: a live stream, tensors of `len` elements, and one call of the deleter.
            unsafe {
                let managed = output.into_dlpack_on(Some(stream.addr())).unwrap().as_ptr();
                assert_eq!(((*managed).dl_tensor.device.kind, (*managed).flags), (2, 1));
                let ours = (*managed).dl_tensor.data as u64;
                assert_eq!(driver::cuMemcpyDtoDAsync_v2(theirs, ours, 4 * len, stream), 0);
                (*managed).deleter.unwrap()(managed);
                // These would take the memory, if it were free.
                (0..3).for_each(|_| drop(plain.run(square(9)).unwrap()));
                let to = found.as_mut_ptr().cast();
                assert_eq!(driver::cuMemcpyDtoHAsync_v2(to, theirs, 4 * len, stream), 0);
                assert_eq!(driver::cuStreamSynchronize(stream), 0);
            }
            assert!(found == plain.run(square(seed)).unwrap()["y"].data::<f32>().unwrap());
        }
    });
}

#[test]
fn tensors_that_come_back_share_one_wait_which_only_a_call_of_the_engine_makes() {
    alone(|| {
        threaded(|engine| {
            let (output, spy) = (on_gpu(engine, &[1.0]), Spy::new());
            for lent in 0..600 {
                // SAFETY: the default stream, and one call of the deleter.
                unsafe {
                    let managed = output.clone().into_dlpack_on(Some(1)).unwrap().as_ptr();
                    (*managed).deleter.unwrap()(managed);
                }
                assert_eq!(spy.count("cuCtxSynchronize"), lent / 256);
            }
        });
    });
}

#[test]
fn another_librarys_tensor_is_read_after_its_work_on_the_default_stream() {
    threaded(|engine| {
        let (mut theirs, predictor) = (0, engine.predictor(negation()).unwrap());
        driver::enter(0);
        assert_eq!(driver::cuMemAlloc_v2(&mut theirs, 16), 0);
        let host = Tensor::from(vec![0_f32; 4]).into_dlpack().unwrap();
        let import = |strides: &[i64]| {
            // SAFETY: the description is valid while `host` lives, and then names the memory above.
            unsafe {
                let mut managed = DLManagedTensorVersioned { deleter: None, ..host.read() };
                (managed.dl_tensor.data, managed.dl_tensor.strides) =
                    (theirs as _, strides.as_ptr());
                managed.dl_tensor.device.kind = 2;
                Tensor::from_dlpack(NonNull::from(Box::leak(Box::new(managed))))
            }
        };
        for value in [1_f32, 2.0, 3.0] {
            // SAFETY: four elements, on the default stream.
            let status =
                unsafe { driver::cuMemsetD32Async(theirs, value.to_bits(), 4, ptr::null_mut()) };
            assert_eq!(status, 0);
            let tensor = import(&[1]).unwrap();
            assert_eq!(
                predictor.run([("x", tensor.clone())]).unwrap()["y"],
                vec![-value; 4].into()
            );
            assert_eq!(tensor.to_cpu().unwrap(), vec![value; 4].into());
        }
        assert!(import(&[0]).unwrap_err().message().ends_with("make it contiguous first"));
    });
}

#[test]
fn an_output_that_comes_back_through_dlpack_is_not_copied() {
    alone(|| {
        threaded(|engine| {
            let (output, spy) = (on_gpu(engine, &[5.0]), Spy::new());
            // SAFETY: nothing else uses the struct.
            let back =
                unsafe { Tensor::from_dlpack(output.into_dlpack_on(None).unwrap()) }.unwrap();
            let outputs = engine.predictor(negation()).unwrap().run([("x", back)]).unwrap();
            assert_eq!(
                (&outputs["y"], spy.count("cuMemcpyDtoDAsync_v2")),
                (&vec![-5_f32].into(), 0)
            );
        });
    });
}
