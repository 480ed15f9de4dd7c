// Runs the cases of test_xstate.py on the real XState: JSON from standard input to standard output.
const x = require("xstate");

function build(config, children, log, services) {
  const service = x.fromPromise(({ self }) => new Promise((resolve, reject) => {
    services[self.id] = { resolve, reject };
  }));
  const actors = { service };
  for (const [name, child] of Object.entries(children)) actors[name] = build(child, {}, log, services);
  const actions = {
    log: ({ event }, { tag }) => log.push(`${config.id} ${tag} ${event.type} ${event.output ?? ""}`),
    raise: x.raise((_, { event }) => ({ type: event })),
    sendTo: x.sendTo((_, { to }) => to, (_, { event }) => ({ type: event })),
    sendParent: x.sendParent((_, { event }) => ({ type: event })),
  };
  return x.createMachine(config, { actors, actions });
}

async function play({ machine, children, steps }) {
  const log = [], services = {}, seen = [];
  const actor = x.createActor(build(machine, children, log, services));
  actor.subscribe({ error() {} });
  actor.start();
  for (const [how, name] of steps) {
    if (how === "send") actor.send({ type: name });
    else services[name]?.[how]("value");
    await new Promise(setImmediate);
    const { value, status } = actor.getSnapshot();
    seen.push({ state: value, status, log: log.splice(0) });
  }
  actor.stop();
  return seen;
}

Promise.all(JSON.parse(require("fs").readFileSync(0)).map(play))
  .then((all) => console.log(JSON.stringify(all)));
