//! Operators that tell the tests what they see, and wait where the tests want them to.

use std::fs::File;
use std::io::{Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::thread;
use std::time::Duration;

use opweave_plugin::{
    Attr, Attributes, Call, DType, Device, In, Level, Operator, Out, Port, Result, Sharing,
    StatefulKernel, export_plugin, operator,
};

export_plugin!("witness", |plugin| {
    let greeting = plugin
        .secret_option("whisper")
        .or(plugin.option("greeting"))
        .unwrap_or_else(|| "hello".into());
    if let Some(file) = plugin.option("farewell") {
        plugin.on_shutdown(move || _ = std::fs::write(file, "shut down"));
    }
    let greet = Operator::new("witness", "Greet").output(Port::new("text")).cpu(move |_| {
        let greeting = greeting.clone();
        Ok(move |call: &Call| call.output_strings(0, &[], [&greeting]))
    });
    let count = Operator::new("witness", "Count")
        .output(Port::new("count").types(&[DType::I64]))
        .stateful(Device::Cpu, |_| Ok(Counter));
    let operators = [stall(), greet, count, look(), address(), hold(), ring(), spin(), say()];
    operators.into_iter().try_for_each(|operator| plugin.add(operator))
});

/// Says `here` on a socket and waits for a byte, when its kernel is created or when that is freed.
fn stall() -> Operator {
    struct Stall(i32);
    impl Drop for Stall {
        fn drop(&mut self) {
            // SAFETY: as in `connect`.
            let mut socket = ManuallyDrop::new(unsafe { File::from_raw_fd(self.0) });
            _ = socket.write_all(b"here").and_then(|()| socket.read_exact(&mut [0]));
        }
    }
    let operator = Operator::new("witness", "Stall").output(Port::new("nothing"));
    operator.attr(Attr::new::<i32>("socket")).attr(Attr::new::<bool>("at_end")).cpu(|node| {
        let stall = Some(Stall(node.attr("socket")?)).filter(|_| node.attr("at_end").unwrap());
        Ok(move |call: &Call| call.output::<f32>(0, &[stall.iter().count()]).map(drop))
    })
}

/// Counts its calls, for each clone.
struct Counter;

impl StatefulKernel for Counter {
    type State = i64;
    const SHARING: Sharing = Sharing::Ordered;

    fn new_state(&self) -> Result<i64> {
        Ok(0)
    }

    fn run(&self, calls: &mut i64, call: &Call) -> Result<()> {
        *calls += 1;
        call.output(0, &[]).map(|count| count[0] = *calls)
    }
}

/// Gives the id of its thread, its thread budget and its seed.
#[operator(domain = "witness", never_blocks)]
fn look(call: &Call, seen: Out<u64, 1>) -> Result<()> {
    let link = std::fs::read_link("/proc/thread-self")?;
    let thread = link.file_name().unwrap_or_default().to_string_lossy().parse()?;
    seen.alloc([3])?.copy_from_slice(&[thread, call.thread_budget() as u64, call.seed()]);
    Ok(())
}

/// Gives the addresses of its input and of its output.
#[operator(domain = "witness", never_blocks)]
fn address(call: &Call, _x: In<f32>, _addresses: Out<u64, 1>) -> Result<()> {
    let (x, addresses) = (call.input(0)?.data::<f32>()?, call.output::<u64>(0, &[2])?);
    addresses.copy_from_slice(&[x.as_ptr().addr() as u64, addresses.as_ptr().addr() as u64]);
    Ok(())
}

/// The socket whose descriptor is the first element.
fn connect(socket: &In<'_, i64, 1>) -> ManuallyDrop<File> {
    // SAFETY: the test keeps it open for longer than the call, and it is not closed here.
    ManuallyDrop::new(unsafe { File::from_raw_fd(socket[[0]] as i32) })
}

/// Says `here` on a socket, and waits for a byte, even if it is cancelled. Then it adds up `x`.
#[operator(domain = "witness")]
fn hold(call: &Call, socket: In<i64, 1>, x: In<f32>, sum: Out<f32, 1>) -> Result<()> {
    let (mut socket, mut for_cancel) = (connect(&socket), connect(&socket));
    socket.write_all(b"here")?;
    call.on_cancel(move || _ = for_cancel.write_all(b"stop"));
    socket.read_exact(&mut [0])?;
    sum.alloc([1])?[[0]] = x.iter().sum();
    Ok(socket.write_all(b"done")?)
}

/// Says `here` on a socket, from the compute pool.
#[operator(domain = "witness", never_blocks)]
fn ring(call: &Call, socket: In<i64, 1>, _same: Out<i64, 1>) -> Result<()> {
    connect(&socket).write_all(b"here")?;
    call.forward(0, 0)
}

/// Stands for a long computation. Given more than one element, it runs until it is cancelled.
#[operator(domain = "witness", never_blocks)]
fn spin(call: &Call, socket: In<i64, 1>, _same: Out<i64, 1>) -> Result<()> {
    if socket.len() > 1 {
        connect(&socket).write_all(b"here")?;
        while !call.is_cancelled() {
            thread::sleep(Duration::from_millis(1));
        }
        connect(&socket).write_all(b"stop")?;
    }
    call.forward(0, 0)
}

#[derive(Attributes)]
struct Repeats {
    /// How often to say it.
    #[attr(default = 1)]
    times: u32,
}

/// Logs at two levels.
#[operator(domain = "witness")]
fn say(repeats: &Repeats, call: &Call, nothing: Out<f32, 1>) -> Result<()> {
    call.log(Level::Info, "a detail");
    (0..repeats.times).for_each(|number| call.log(Level::Warn, format_args!("100% of {number}")));
    nothing.zeros([0]).map(drop)
}
