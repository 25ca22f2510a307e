"""`router deploy`: starts the engines, the router and their monitoring on one node, with Compose or systemd.

up.py shows the order: settings, then a deployment, then a plan of files and commands, then checks, and only then
changes. The files that an operator reads are in the project's deploy/ folder, which project.py finds.

    node.py, read_settings.py       the settings of node.env
    machine.py                      what this node has
    model.py, host_memory.py        what follows from the model, the GPU and the memory
    deployment.py                   which processes run, and where each listens
    engines.py, router_config.py    each process's command and settings, with monitoring.py and firewall.py
    compose_plan.py, systemd_plan.py
    checks.py                       whether this node can run the plan
    trial.py                        whether the router's own user can use its config
    startup.py                      waits for the services, and shows why one fails
    last_good.py                    the settings to go back to after a failed start
    summary.py, hints.py            what the user is told before and after
    join.py                         further nodes
    export.py                       files for people who run their own engines
"""
