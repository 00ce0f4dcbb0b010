return require("cistern.policy.demand").utilization
