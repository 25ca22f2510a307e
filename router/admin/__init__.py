"""What operators and RL trainers call.

api, gateway      the `/admin` routes, and the trainers' routes
page              the status page (static/), and the JSON routes that it and the commands read
access            who may read those routes
snapshot          `/status`: the fleet and its traffic, from the metrics (readings), with what is wrong (problems)
                  and why turns missed their cache (misses)
activity          `/status/activity`: the timeline, and who waits or was refused
lookup            `/status/requests`: finds recent requests, and says where their time went (causes)
status, requests  the commands `router status` and `router requests`, which reach a router through `client`
"""
