//! `opweave serve`.

use std::env;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::value_parser;
use opweave::{BatchOptions, Config, Device, Graph, Isolation};
use opweave_server::{Access, Deployment, Options, Server};

use crate::plugins::Plugins;
use crate::{Failure, print};

const TOKEN: &str = "OPWEAVE_TOKEN";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A .toml pipeline or an .onnx model. Its name is that of its file, without the ending, unless given
    #[arg(required = true, value_name = "[NAME=]GRAPH", value_parser = named_graph)]
    graphs: Vec<(String, PathBuf)>,
    #[command(flatten)]
    plugins: Plugins,
    /// The address and the port. One that is not loopback needs OPWEAVE_TOKEN or --no-token
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8000", value_parser = address)]
    listen: SocketAddr,
    /// Answers whoever reaches the port, as behind a gateway that checks callers itself
    #[arg(long)]
    no_token: bool,
    /// Joins concurrent requests into batches of up to this many rows. Rows must be independent
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    max_batch: u32,
    /// How many batches of each graph run at once [default: to suit the graph and the cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    concurrency: Option<u16>,
    /// How many requests may wait for each graph
    #[arg(long, value_name = "N", default_value_t = BatchOptions::default().max_queue)]
    max_queue: usize,
    /// The largest request, such as 512KiB or 1GiB
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size)]
    max_body: usize,
    /// The longest that a request may wait and run
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    timeout: Duration,
    /// The longest that a client may be idle, or take to send its headers or its body
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    idle_timeout: Duration,
    /// cpu, cuda or cuda:N, in place of OPWEAVE_DEVICE
    #[arg(long)]
    device: Option<Device>,
}

fn named_graph(argument: &str) -> Result<(String, PathBuf), String> {
    // A path may have a `=` too.
    let named =
        argument.split_once('=').filter(|it| !it.0.contains('/') && !Path::new(argument).exists());
    let stem = || Path::new(argument).file_stem().and_then(|it| it.to_str()).unwrap_or_default();
    let (name, path) = named.unwrap_or_else(|| (stem(), argument));
    Ok((name.into(), path.into()))
}

fn address(argument: &str) -> Result<SocketAddr, String> {
    let found = argument.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or("expected an address and a port, such as 127.0.0.1:8000 or 0.0.0.0:8080".into())
}

fn size(argument: &str) -> Result<usize, &'static str> {
    // Sizes are written as in the settings.
    let mut config = Config::default();
    let size = config.set("OPWEAVE_MEMORY_LIMIT", argument).ok().map(|()| config.memory_limit);
    size.filter(|&size| size <= 2 << 30).ok_or("expected a size of up to 2GiB, such as 64MiB")
}

fn seconds(argument: &str) -> Result<Duration, &'static str> {
    let seconds = argument.parse().ok().filter(|seconds| (1e-3..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds from 0.001 to 1000000")
}

impl Arguments {
    fn access(&self) -> Result<Access, Failure> {
        let token = env::var_os(TOKEN).unwrap_or_default();
        match (token.to_string_lossy().trim(), self.no_token) {
            ("", true) => Ok(Access::Anyone),
            ("", false) if self.listen.ip().is_loopback() => Ok(Access::Local),
            ("", false) => Err(Failure::usage(format_args!(
                "other machines can reach {}, so set {TOKEN} to a secret that clients must send, \
                 or pass --no-token to let anyone call",
                self.listen
            ))),
            (_, true) => {
                Err(Failure::usage(format_args!("{TOKEN} is set, so leave out --no-token")))
            }
            (token, false) if token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Access::Token(token.into()))
            }
            _ => {
                Err(Failure::usage(format_args!("{TOKEN} must be printable ASCII, without spaces")))
            }
        }
    }

    fn deploy(&self, config: Config) -> Result<Deployment, Failure> {
        let graphs = self.graphs.iter().map(|(_, path)| Graph::load(path));
        let graphs = graphs.collect::<opweave::Result<Vec<_>>>()?;
        let engine = self.plugins.engine(config)?;
        let mut deployment = Deployment::new(engine.clone(), self.plugins.option_values());
        let mut options = BatchOptions::default();
        (options.max_batch, options.max_queue) = (self.max_batch as usize, self.max_queue);
        options.concurrency = self.concurrency.map(usize::from);
        for ((name, path), graph) in self.graphs.iter().zip(graphs) {
            let predictor = engine.predictor(graph).map_err(|error| error.to_string());
            let added = predictor.and_then(|predictor| deployment.add(name, predictor, &options));
            added.map_err(|why| Failure::usage(format_args!("{}: {why}", path.display())))?;
        }
        Ok(deployment)
    }
}

pub(crate) fn serve(mut config: Config, mut arguments: Arguments) -> Result<(), Failure> {
    config.device = arguments.device.unwrap_or(config.device);
    let settings = config.settings();
    if settings.iter().any(|it| it.name == "CUSTOM_OP_ISOLATION" && it.source == "default") {
        config.custom_op_isolation = Isolation::Process;
    }
    arguments.plugins.make_replaceable();
    let Arguments { listen: address, timeout, idle_timeout, max_body, .. } = arguments;
    let options = Options { address, access: arguments.access()?, timeout, idle_timeout, max_body };
    let server = Server::bind(options, config.cpu_threads).map_err(|error| {
        Failure::usage(format_args!(
            "cannot listen on {address}: {error}; choose another with --listen"
        ))
    })?;
    let deployment = arguments.deploy(config.clone())?;
    let reload = move || arguments.deploy(config.clone()).map_err(|Failure(message, _)| message);
    server.run(deployment, |greeting| _ = print(greeting), reload).map_err(Failure::run)
}
